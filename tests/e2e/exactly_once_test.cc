// An append runs once, and whole or not at all. The appends of one message are admitted together,
// so a test can put one append in the queue behind another without a race.
#include <chrono>
#include <future>
#include <string>
#include <vector>

#include "client/append_stream.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/raw_session.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using client::AppendResult;
using client::Reason;
using client::SessionAppend;
using testing::AllOf;
using testing::AnyOf;
using testing::Each;
using testing::ElementsAre;
using testing::Field;

constexpr char kRetried[] = "kda-fp32";

auto At(int64_t position) { return Field("position", &AppendResult::position, position); }

std::vector<AppendResult> SendAll(const std::vector<SessionAppend>& appends) {
  return SharedServer().client().Append(appends);
}

// The export of a session that took pieces of these lengths, undisturbed.
auto Undisturbed(const std::vector<int64_t>& pieces) {
  const RawSession session(SharedServer(), kRetried);
  int64_t position = 0;
  for (const int64_t count : pieces)
    position = session.Send(session.Append(position, count)).position;
  return session.Export();
}

TEST(ExactlyOnce, CommittedRequestGetsItsCachedReply) {
  for (const int64_t count : {1, 70}) {
    const RawSession session(SharedServer(), kRetried);
    const SessionAppend append = session.Append(0, count);
    const AppendResult first = session.Send(append);
    ASSERT_THAT(first, AllOf(IsOk(), At(count)));
    EXPECT_FALSE(first.replayed);
    ASSERT_THAT(session.Send(session.Append(count, 2)), IsOk());

    const AppendResult again = session.Send(append);
    ASSERT_THAT(again, AllOf(IsOk(), At(count)));
    EXPECT_TRUE(again.replayed);
    EXPECT_TRUE(again.outputs.at(0).data == first.outputs.at(0).data);
    EXPECT_TRUE(session.Export() == Undisturbed({count, 2}));
  }
}

TEST(ExactlyOnce, AnIdWithOtherValuesOfTheSameLengthIsRefused) {
  const RawSession session(SharedServer(), kRetried);
  const SessionAppend append = session.Append(0, 70);
  SessionAppend other = append;
  other.inputs = session.Append(1, 70).inputs;
  const auto refused = IsRefused(Reason::kBadRequest, "other values");
  EXPECT_THAT(SendAll({append, other}), ElementsAre(IsOk(), refused));
  EXPECT_THAT(session.Send(other), refused);
  EXPECT_TRUE(session.Send(append).replayed);

  const std::vector<int32_t> ids = {1, 2, 3};
  SessionAppend token_append{
      .model = "mamba2", .session = session.id(), .open = true, .request_id = "1"};
  token_append.token_ids = std::span(ids).first(2);
  EXPECT_THAT(session.Send(token_append), IsOk());
  token_append.token_ids = std::span(ids).last(2);
  EXPECT_THAT(session.Send(token_append), refused);
}

TEST(ExactlyOnce, ARetryOfAQueuedRequestSharesItsResult) {
  const RawSession session(SharedServer(), kRetried);
  const SessionAppend append = session.Append(0, 150);
  const std::vector<AppendResult> results = SendAll({append, append});
  ASSERT_THAT(results, Each(AllOf(IsOk(), At(150))));
  EXPECT_FALSE(results[0].replayed);
  EXPECT_TRUE(results[1].replayed);
  EXPECT_TRUE(results[0].outputs.at(0).data == results[1].outputs.at(0).data);
  EXPECT_TRUE(session.Export() == Undisturbed({150}));
}

TEST(ExactlyOnce, RacingCopiesRunOnce) {
  const RawSession session(SharedServer(), kRetried);
  for (int64_t position = 0; position < 200; position += 10) {
    const SessionAppend append = session.Append(position, 10);
    std::vector<std::future<AppendResult>> copies(4);
    for (auto& copy : copies)
      copy = std::async(std::launch::async, [&] { return session.Send(append); });
    int runs = 0;
    for (auto& copy : copies) {
      const AppendResult result = copy.get();
      EXPECT_THAT(result, AllOf(IsOk(), At(position + 10)));
      runs += result.replayed ? 0 : 1;
    }
    EXPECT_EQ(runs, 1);
  }
}

TEST(ExactlyOnce, EvictedReplyIsNeverComputedAgain) {
  const TestServer server(SmallConfig({{"reply_cache_bytes", 4096}}));
  const RawSession session(server, "m");
  const SessionAppend append = session.Append(0, 100);
  ASSERT_THAT(session.Send(append), IsOk());
  ASSERT_THAT(session.Send(session.Append(100, 1)), IsOk());
  const auto before = session.Export();
  EXPECT_THAT(session.Send(append), AllOf(IsRefused(Reason::kReplyLost), At(101)));
  EXPECT_TRUE(session.Export() == before);
}

TEST(ExactlyOnce, OtherPositionsAreRefusedWithTheCurrentOne) {
  const RawSession session(SharedServer(), kRetried);
  ASSERT_THAT(session.Send(session.Append(0, 5)), IsOk());
  for (const int64_t position : {0, 4, 6, 100}) {
    EXPECT_THAT(session.Send(session.Append(position, 1)),
                AllOf(IsRefused(Reason::kWrongPosition, "position 5"), At(5)));
  }
  EXPECT_TRUE(session.Export() == Undisturbed({5}));
}

TEST(ExactlyOnce, LateDuplicatesDoNotAffectTheNextSessionOfThatId) {
  const RawSession first(SharedServer(), kRetried);
  const SessionAppend late = first.Append(0, 3);
  SessionAppend open = first.Append(0, 0);
  open.open = true;
  open.epoch = 0;
  EXPECT_THAT(first.Send(open), IsRefused(Reason::kSessionExists));
  ASSERT_THAT(first.Close(), IsOk());
  EXPECT_THAT(first.Close(), IsOk());
  EXPECT_THAT(first.Send(late), IsRefused(Reason::kSessionClosed));

  const AppendResult second = first.Send(open);
  ASSERT_THAT(second, IsOk());
  EXPECT_NE(second.epoch, late.epoch);
  EXPECT_THAT(first.Send(late), AllOf(IsRefused(Reason::kWrongEpoch), At(0)));
  first.Close().IgnoreError();
  EXPECT_EQ(first.Get().value().epoch, second.epoch);

  // Nor can a late open bring a closed session back.
  ASSERT_THAT(SharedServer().client().CloseSession(kRetried, first.id(), 0), IsOk());
  EXPECT_THAT(first.Send(open), IsRefused(Reason::kSessionClosed));
}

TEST(Pipelining, NextPositionCountsQueuedAppends) {
  const RawSession session(SharedServer(), kRetried);
  EXPECT_THAT(SendAll({session.Append(0, 150), session.Append(150, 1), session.Append(151, 20)}),
              ElementsAre(AllOf(IsOk(), At(150)), AllOf(IsOk(), At(151)), AllOf(IsOk(), At(171))));
  EXPECT_TRUE(session.Export() == Undisturbed({150, 1, 20}));
}

TEST(Pipelining, EachAppendOfAMessageHasItsOwnResult) {
  const RawSession good(SharedServer(), kRetried);
  const RawSession other_model(SharedServer(), "ssd-bf16");
  const RawSession bad(SharedServer(), kRetried);
  const RawSession closed(SharedServer(), kRetried);
  ASSERT_THAT(closed.Close(), IsOk());
  SessionAppend incomplete = bad.Append(0, 4);
  incomplete.inputs.pop_back();
  const auto behind_a_failure =
      AnyOf(IsRefused(Reason::kWrongPosition), IsRefused(Reason::kEarlierAppendFailed));
  EXPECT_THAT(SendAll({good.Append(0, 1), incomplete, closed.Append(0, 1), bad.Append(4, 1),
                       other_model.Append(0, 100), good.Append(1, 30)}),
              ElementsAre(IsOk(), IsRefused(Reason::kBadTensor), IsRefused(Reason::kSessionClosed),
                          behind_a_failure, IsOk(), IsOk()));
  EXPECT_TRUE(good.Export() == Undisturbed({1, 30}));
  EXPECT_TRUE(bad.Export() == Undisturbed({}));
}

TEST(Pipelining, StreamAnswersInOrderAndOutlivesARefusal) {
  const RawSession slow(SharedServer(), kRetried);
  const RawSession quick(SharedServer(), kRetried);
  client::AppendStream stream(SharedServer().client());
  const auto send = [&](const SessionAppend& append) { return stream.Send({&append, 1}); };
  auto prefill = send(slow.Append(0, 200));
  auto refused = send(quick.Append(7, 1));
  std::vector<std::future<std::vector<AppendResult>>> steps(200);
  for (int64_t i = 0; i < 200; ++i) steps[i] = send(quick.Append(i, 1));

  EXPECT_THAT(prefill.get(), ElementsAre(AllOf(IsOk(), At(200))));
  EXPECT_THAT(refused.get(), ElementsAre(IsRefused(Reason::kWrongPosition)));
  for (int64_t i = 0; i < 200; ++i)
    EXPECT_THAT(steps[i].get(), ElementsAre(AllOf(IsOk(), At(i + 1))));
  EXPECT_TRUE(quick.Export() == Undisturbed(std::vector<int64_t>(200, 1)));
}

// Abandons a long prefill at ever later moments. Whichever side wins each race, the session must
// be wholly before the append or wholly after it.
class AllOrNothing : public DeviceTest {
 protected:
  static constexpr int64_t kLength = 2048;

  static void Race(const auto& abandon) {
    const TestServer& server = SharedServer(GetParam());
    const RawSession baseline(server, "ssd-bf16", 10 + kLength);
    ASSERT_THAT(baseline.Send(baseline.Append(0, 10)), IsOk());
    const auto before = baseline.Export();
    ASSERT_THAT(baseline.Send(baseline.Append(10, kLength)), IsOk());
    const auto after = baseline.Export();

    for (const int milliseconds : {1, 2, 3, 5, 8, 13, 21, 34}) {
      const RawSession session(server, "ssd-bf16", 10 + kLength);
      ASSERT_THAT(session.Send(session.Append(0, 10)), IsOk());
      const SessionAppend append = session.Append(10, kLength);
      abandon(server, append, std::chrono::milliseconds(milliseconds));
      const auto found = session.Export();
      EXPECT_TRUE(found == before || found == after) << "at position " << found.first;

      // The abandoned request may still be queued. A retry that joins it then fails with it.
      EXPECT_TRUE(Eventually([&] { return session.Send(append).status.ok(); }));
      EXPECT_TRUE(session.Export() == after);
    }
  }
};
RONDO_ON_EACH_DEVICE(AllOrNothing);

TEST_P(AllOrNothing, WhenCancelled) {
  Race([](const TestServer& server, const SessionAppend& append, std::chrono::milliseconds delay) {
    client::AppendStream stream(server.client());
    stream.Send({&append, 1}).wait_for(delay);
  });
}

TEST_P(AllOrNothing, PastItsDeadline) {
  Race([](const TestServer& server, const SessionAppend& append, std::chrono::milliseconds delay) {
    const client::Client hasty(server.address(), {.timeout = delay, .max_attempts = 1});
    ASSERT_THAT(hasty.WaitUntilReady(std::chrono::minutes(1)), IsOk());
    EXPECT_THAT(hasty.Append({&append, 1}).front().status.code(),
                AnyOf(absl::StatusCode::kOk, absl::StatusCode::kDeadlineExceeded));
  });
}

TEST(Cancellation, FailsTheAppendsBehind) {
  // Few bytes and much arithmetic, so that the cancellation nearly always comes first.
  constexpr int64_t kLength = 4096;
  const Operator heavy = RandomOperator(MakeSpec(Family::kGdn, DType::kBf16, 1, 2, 512, 256), 1);
  const TestServer server({.models = {{"m", heavy}},
                           .limits = {{"max_message_bytes", 32 << 20},
                                      {"staging_bytes", 128 << 20},
                                      {"prefill_slice_tokens", 64}}});
  // A cancellation that comes too late is no fault, but one of them must come in time.
  EXPECT_TRUE(Eventually([&] {
    const RawSession session(server, "m", kLength + 1);
    const auto submit = [&](client::AppendStream& stream, int64_t position, int64_t count) {
      const SessionAppend append = session.Append(position, count);
      auto results = stream.Send({&append, 1});
      EXPECT_TRUE(Eventually([&] {
        const client::SessionInfo info = session.Get().value();
        return info.position + info.queued_tokens == position + count;
      }));
      return results;
    };
    client::AppendStream abandoned(server.client());
    client::AppendStream patient(server.client());
    submit(abandoned, 0, kLength);
    auto behind = submit(patient, kLength, 1);
    abandoned.Cancel(absl::CancelledError());

    const AppendResult result = behind.get().front();
    const bool cancelled = session.Export().first == 0;
    if (cancelled) {
      EXPECT_THAT(result, AllOf(IsRefused(Reason::kEarlierAppendFailed), At(0)));
    } else {
      EXPECT_THAT(result, AllOf(IsOk(), At(kLength + 1)));
    }
    EXPECT_THAT(session.Close(), IsOk());
    return cancelled;
  }));
}

}  // namespace
}  // namespace rondo::test
