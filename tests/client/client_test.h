// A real server of one small operator, behind a proxy that loses messages.
#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "client/session.h"
#include "tests/client/lossy_proxy.h"
#include "tests/e2e/harness/checked_session.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {

class ClientTest : public testing::Test {
 protected:
  using Progress = client::Progress;
  using Session = client::Session;
  using milliseconds = std::chrono::milliseconds;

  explicit ClientTest(const Config& config = SmallConfig(), const Flags& flags = {})
      : server_(config, Device::kCpu, flags) {}

  client::Client Connect(int attempts, milliseconds timeout = std::chrono::minutes(1)) const {
    return client::Client(proxy_.address(), {.timeout = timeout,
                                             .max_attempts = attempts,
                                             .first_pause = milliseconds(1),
                                             .longest_pause = milliseconds(2)});
  }

  Session NewSession(int attempts, std::string id = "s") const {
    return {Connect(attempts), model_, std::move(id)};
  }

  // Checks a session, and the outputs that it got, against one that met no faults.
  void ExpectAppliedOnce(const Session& session, const std::string& outputs, int64_t tokens,
                         std::vector<int64_t> split) const {
    Session baseline = server_.NewSession("m");
    const Progress expected = baseline.Append(text_.Slice(0, tokens), {.split = std::move(split)});
    EXPECT_EQ(session.position(), tokens);
    EXPECT_TRUE(outputs == expected.outputs.at(0).data);
    EXPECT_TRUE(server_.client().ExportSession("m", session.id()).value().bytes ==
                baseline.Export().value().bytes);
  }

  // Sends the folder's file `in` through the proxy, four tokens at a time, and writes `out`.
  Exit AppendByCommand(const TemporaryFolder& folder) const {
    return Process("rondo",
                   {"append", "--server", proxy_.address(), "--session", "s", "--split", "4",
                    "--input", folder / "in", "--output", folder / "out", "--timeout", "600"},
                   {"XDG_STATE_HOME=" + folder / "home"})
        .Wait();
  }

  static std::string Output(const auto& result) {
    EXPECT_THAT(result, IsOk());
    return result.outputs.at(0).data;
  }

  TestServer server_;
  LossyProxy proxy_{server_.address()};
  const client::ModelInfo model_ = server_.Model("m");
  const OperatorSpec spec_ = server_.op("m").spec;
  const Inputs text_{spec_, Tokens(spec_, 300, /*seed=*/1)};
};

}  // namespace rondo::test
