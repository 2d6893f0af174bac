// 256 sessions at once, mixing prefill and decode on two models.
#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <latch>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/pipeline.h"
#include "tests/e2e/harness/checked_session.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/test_server.h"

namespace rondo::test {
namespace {

constexpr int kCallers = 32;
constexpr int kSessionsPerCaller = 8;
constexpr int kSteps = 20;
constexpr int64_t kTextTokens = 512;
constexpr std::array<const char*, 2> kModels = {"kda", "ssd"};

// Each session reads the text from its own start, with prefills of its own lengths at its own
// steps.
int64_t StartOf(int session) { return session; }
int64_t LengthOf(int session, int step) {
  if (step == 0) return 9 + session * 37 % 140;
  if (step == 1 + session % (kSteps - 1)) return 9 + session % 60;
  return (session + step) % 7 == 0 ? 3 : 1;
}

struct Outcome {
  std::string outputs;
  std::string state;
};

// Drives a caller's sessions, two steps ahead of the results, and returns the outcome of the one at
// `sampled`. Half of the callers step their sessions in one message, and half in one each.
Outcome RunCaller(const client::Client& client, const client::ModelInfo& model, const Inputs& text,
                  int caller, int sampled, std::latch& all_open) {
  std::vector<client::Session> sessions;
  sessions.reserve(kSessionsPerCaller);
  for (int i = 0; i < kSessionsPerCaller; ++i) {
    EXPECT_THAT(sessions.emplace_back(client, model, client::NewRequestId()).Append({}), IsOk());
  }
  all_open.arrive_and_wait();

  Outcome outcome;
  client::Pipeline pipeline(client);
  int received = 0;
  const auto receive_until = [&](size_t pending) {
    while (pipeline.pending() > pending) {
      for (const client::AppendResult& result : pipeline.Receive()) {
        ASSERT_THAT(result, IsOk());
        if (received++ % kSessionsPerCaller == sampled)
          outcome.outputs += result.outputs.at(0).data;
      }
    }
  };

  const size_t per_message = caller / 2 % 2 == 0 ? kSessionsPerCaller : 1;
  std::array<int64_t, kSessionsPerCaller> sent{};
  for (int step = 0; step < kSteps; ++step) {
    std::vector<client::Step> message;
    for (int i = 0; i < kSessionsPerCaller; ++i) {
      const int session = caller * kSessionsPerCaller + i;
      const int64_t length = LengthOf(session, step);
      message.push_back({&sessions[i], text.Slice(StartOf(session) + sent[i], length)});
      sent[i] += length;
      if (message.size() == per_message) pipeline.Send(std::exchange(message, {}));
    }
    receive_until(kSessionsPerCaller / per_message);
  }
  receive_until(0);
  outcome.state = sessions[sampled].Export().value().bytes;
  return outcome;
}

Outcome RunAlone(const TestServer& server, const std::string& model, const Tokens& text,
                 int session) {
  CheckedSession alone(server, model);
  Outcome outcome;
  for (int step = 0; step < kSteps; ++step) {
    outcome.outputs += alone.Append(
        text.Slice(StartOf(session) + alone.session().position(), LengthOf(session, step)));
  }
  alone.CheckState();
  outcome.state = alone.session().Export().value().bytes;
  return outcome;
}

Config LoadConfig(Device device) {
  const bool gpu = device == Device::kCuda;
  const OperatorSpec kda =
      MakeSpec(Family::kKda, DType::kBf16, gpu ? 32 : 1, gpu ? 32 : 1, 128, 128);
  const OperatorSpec ssd = MakeSpec(Family::kSsd, DType::kBf16, gpu ? 8 : 1, gpu ? 64 : 2, 128, 64);
  return {.models = {{"kda", RandomOperator(kda, 1)}, {"ssd", RandomOperator(ssd, 2)}},
          .limits = {{"state_pool_bytes", gpu ? 1 << 30 : 64 << 20},
                     {"staging_bytes", gpu ? 512 << 20 : 64 << 20},
                     {"transfer_bytes", gpu ? 128 << 20 : 32 << 20},
                     {"max_message_bytes", gpu ? 64 << 20 : 16 << 20},
                     {"prefill_slots", 16},
                     {"prefill_slice_tokens", 64}}};
}

class Load : public DeviceTest {};
RONDO_ON_EACH_DEVICE(Load);

TEST_P(Load, SessionsShareBatchesWithTheSameBitsAsAlone) {
  const TestServer server(LoadConfig(GetParam()), GetParam());
  std::vector<Tokens> texts;
  std::vector<Inputs> inputs;
  for (const char* model : kModels) {
    const OperatorSpec& spec = server.op(model).spec;
    inputs.emplace_back(spec, texts.emplace_back(spec, kTextTokens, 3));
  }

  std::vector<client::Client> connections;
  connections.reserve(8);
  for (int i = 0; i < 8; ++i)
    connections.emplace_back(server.address(), client::RetryPolicy{.max_attempts = 1000});
  std::latch all_open(kCallers);
  std::vector<std::future<Outcome>> running(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) {
    running[caller] =
        std::async(std::launch::async, RunCaller, connections[caller % connections.size()],
                   server.Model(kModels[caller % 2]), std::cref(inputs[caller % 2]), caller,
                   caller % kSessionsPerCaller, std::ref(all_open));
  }
  std::vector<Outcome> outcomes(kCallers);
  std::ranges::transform(running, outcomes.begin(), [](auto& future) { return future.get(); });

  EXPECT_TRUE(Eventually([&] { return server.Metric("rondo_sessions") == 256; }));
  for (const char* model : kModels) {
    for (const char* phase : {"decode", "prefill"}) {
      const std::vector<std::string> labels = {absl::StrCat("model=\"", model, "\""),
                                               absl::StrCat("phase=\"", phase, "\"")};
      EXPECT_GT(server.Metric("rondo_batch_sessions_sum", labels),
                server.Metric("rondo_batch_sessions_count", labels))
          << "no batch had several sessions in " << model << " " << phase;
    }
  }

  for (const int caller : {0, 5, 10, 15, 25, 30}) {
    const int session = caller * kSessionsPerCaller + caller % kSessionsPerCaller;
    const Outcome alone = RunAlone(server, kModels[caller % 2], texts[caller % 2], session);
    EXPECT_TRUE(outcomes[caller].outputs == alone.outputs) << "session " << session;
    EXPECT_TRUE(outcomes[caller].state == alone.state) << "session " << session;
  }
}

}  // namespace
}  // namespace rondo::test
