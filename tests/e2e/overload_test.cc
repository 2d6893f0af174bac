// More appends than the server can take.
#include <cstdint>
#include <deque>
#include <future>
#include <vector>

#include "client/append_stream.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/raw_session.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using Appends = std::vector<client::SessionAppend>;
using Results = std::vector<client::AppendResult>;

// Many streams send the same appends at once, so whatever is shed is also the retry of another.
TEST(Overload, AFloodIsShedAndNothingRunsTwice) {
  const TestServer server(SmallConfig({{"max_queued_appends", 4}}));
  std::deque<client::AppendStream> streams;
  while (streams.size() < 8) streams.emplace_back(server.client());
  const RawSession baseline(server, "m");
  ASSERT_THAT(baseline.Send(baseline.Append(0, 200)), IsOk());

  int64_t refused = 0;
  int64_t shed = 0;
  ASSERT_TRUE(Eventually([&] {
    const RawSession a(server, "m");
    const RawSession b(server, "m");
    const Appends appends = {a.Append(0, 200), b.Append(0, 200)};
    std::vector<std::future<Results>> answers(64);
    for (size_t i = 0; i < answers.size(); ++i) {
      answers[i] = streams[i % streams.size()].Send(appends);
    }

    int originals = 0;
    for (std::future<Results>& answer : answers) {
      const Results results = answer.get();
      EXPECT_EQ(results.size(), appends.size());
      for (const client::AppendResult& result : results) {
        if (result.status.ok()) {
          originals += !result.replayed;
          continue;
        }
        ++refused;
        shed += result.epoch == 0;  // The scheduler never saw it, or it would have an epoch.
        EXPECT_THAT(result, IsRefused(client::Reason::kOverloaded,
                                      result.epoch == 0 ? "max_queued_appends" : "already wait"));
      }
    }
    EXPECT_EQ(originals, 2);
    for (const RawSession* session : {&a, &b}) {
      EXPECT_TRUE(session->Export() == baseline.Export());
      EXPECT_THAT(session->Close(), IsOk());
    }
    return shed > 0;
  }));
  EXPECT_EQ(server.Metric("rondo_refusals_total", {R"(reason="overloaded")"}), refused);

  // The flood has left nothing behind: a load within the limit is never refused.
  const RawSession later(server, "m");
  std::vector<std::future<Results>> answers(3);
  for (int64_t position = 0; position < 198;) {
    for (auto& answer : answers) answer = streams[0].Send(Appends{later.Append(position++, 1)});
    for (auto& answer : answers) ASSERT_THAT(answer.get().front(), IsOk());
  }
}

}  // namespace
}  // namespace rondo::test
