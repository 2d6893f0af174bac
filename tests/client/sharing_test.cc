// Client objects that several threads use at once.
#include <atomic>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/pipeline.h"
#include "tests/client/client_test.h"

namespace rondo::test {
namespace {

using Sharing = ClientTest;

// Runs `work` on eight threads, each with its number.
void OnThreads(const auto& work) {
  std::vector<std::jthread> threads(8);
  for (int i = 0; i < std::ssize(threads); ++i) threads[i] = std::jthread(work, i);
}

TEST_F(Sharing, EveryForkGetsAChildOfItsOwn) {
  Session root = NewSession(1);
  ASSERT_THAT(root.Append(text_.Slice(0, 5)), IsOk());
  std::atomic<int> contested_forks = 0;
  OnThreads([&](int thread) {
    for (int i = 0; i < 8; ++i) {
      contested_forks += root.Fork(absl::StrCat("contested-", i)).ok();
      EXPECT_THAT(root.Fork(absl::StrCat(thread, "-", i)), IsOk());
    }
  });
  EXPECT_EQ(contested_forks, 8);
  EXPECT_EQ(server_.Model("m").live_sessions, 1 + 8 + 64);
}

TEST_F(Sharing, EqualAppendsAreEachAppliedOrRefused) {
  Session session = NewSession(1);
  std::atomic<int> applied = 0;
  OnThreads([&](int) {
    for (int i = 0; i < 20; ++i) {
      const Progress progress = session.Append(text_.Slice(0, 2), {.split = {1}});
      EXPECT_THAT(progress,
                  testing::AnyOf(IsOk(), IsRefused(client::Reason::kBadRequest, "in use")));
      applied += progress.status.ok();
    }
  });
  EXPECT_GT(applied, 0);
  EXPECT_EQ(server_.client().GetSession("m", "s").value().position, 2 * applied);
}

TEST_F(Sharing, APipelineHoldsItsSessionsUntilTheirResults) {
  const auto in_use = IsRefused(client::Reason::kBadRequest, "in use");
  Session session = NewSession(1);
  Session other = NewSession(1, "other");
  ASSERT_THAT(session.Append({}), IsOk());
  const std::vector<client::Step> both = {{&other}, {&session, text_.Slice(1, 1)}};
  client::Pipeline first(Connect(1));
  client::Pipeline second(Connect(1));
  first.Send({{client::Step{&session, text_.Slice(0, 1)}}});
  EXPECT_THAT(session.Append(text_.Slice(1, 1)), in_use);
  EXPECT_THAT(session.Fork("child"), in_use);
  EXPECT_THAT(client::AppendAll(Connect(1), both), testing::ElementsAre(in_use, in_use));
  second.Send(both);
  EXPECT_THAT(second.Receive(), testing::ElementsAre(in_use, in_use));
  EXPECT_THAT(second.Receive(),
              testing::ElementsAre(IsRefused(client::Reason::kBadRequest, "pending")));

  const std::string outputs = Output(first.Receive().at(0));
  ExpectAppliedOnce(session, outputs + Output(client::AppendAll(Connect(1), both).at(1)), 2, {1});
}

TEST_F(Sharing, ThreadsTakeTurnsAtAPipeline) {
  Session session = NewSession(1);
  client::Pipeline pipeline(Connect(1));
  OnThreads([&](int) {
    for (int i = 0; i < 10; ++i) {
      pipeline.Send({{client::Step{&session, text_.Slice(0, 1)}}});
      EXPECT_THAT(pipeline.Receive(), testing::ElementsAre(IsOk()));
    }
  });
  EXPECT_EQ(server_.client().GetSession("m", "s").value().position, 80);
}

}  // namespace
}  // namespace rondo::test
