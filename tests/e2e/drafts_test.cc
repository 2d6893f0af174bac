// Tokens that are taken back leave no trace, and taking them back happens exactly once.
#include <cstdint>
#include <string>
#include <vector>

#include "client/pipeline.h"
#include "client/session.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/raw_session.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using client::AppendResult;
using client::Reason;
using client::Session;
using client::SessionAppend;
using client::SessionInfo;
using client::Step;
using testing::Each;
using testing::ElementsAre;

constexpr char kModelWithDrafts[] = "kda-fp32";
constexpr char kModelWithoutDrafts[] = "gla-no-drafts-fp32";
constexpr int64_t kLongestDraft = 8;
constexpr int64_t kTwoSlices = 140;  // The shared server's slices have 128 tokens.

std::string Output(const auto& result) {
  EXPECT_THAT(result, IsOk());
  return result.outputs.at(0).data;
}

// A session that drafts, and a plain twin that is sent only the tokens that the first one keeps.
// Any difference between their bits fails the test.
class Twins {
 public:
  Twins(const TestServer& server, const std::string& model)
      : drafter_(server.NewSession(model)),
        plain_(server.NewSession(model)),
        text_(server.op(model).spec, Tokens(server.op(model).spec, 1000, /*seed=*/1)) {}

  Session& drafter() { return drafter_; }

  // Tokens that neither has seen.
  std::vector<client::TensorView> Fresh(int64_t count) {
    used_ += count;
    return text_.Slice(used_ - count, count);
  }

  // Drafts `count` tokens. The caller must then rewind all but the first `keep`.
  void Draft(int64_t count, int64_t keep, int64_t rewind = 0) {
    const auto draft = Fresh(count);
    Keep(draft, keep, Output(drafter_.Append(draft, {.draft = true, .rewind = rewind})));
  }

  // Sends the first `keep` tokens of a draft to the plain twin, and compares their outputs.
  void Keep(const std::vector<client::TensorView>& draft, int64_t keep, const std::string& output) {
    const std::string kept =
        Output(plain_.Append(client::SliceTokens(draft, 0, keep), {.split = {1}}));
    const int64_t token_bytes = drafter_.model().outputs.at(0).bytes();
    EXPECT_EQ(std::ssize(output), client::CountTokens(draft) * token_bytes);
    EXPECT_TRUE(output.starts_with(kept));
  }

  void Append(int64_t count, int64_t rewind = 0) {
    const auto tokens = Fresh(count);
    EXPECT_TRUE(Output(drafter_.Append(tokens, {.rewind = rewind})) ==
                Output(plain_.Append(tokens)));
  }

  void ExpectSameSnapshots() const {
    const client::Snapshot drafted = drafter_.Export().value();
    EXPECT_EQ(drafted.position, plain_.position());
    EXPECT_TRUE(drafted.bytes == plain_.Export().value().bytes);
  }

 private:
  Session drafter_;
  Session plain_;
  Inputs text_;
  int64_t used_ = 0;
};

class Drafts : public DeviceTest {
 protected:
  static TestServer& server() { return SharedServer(GetParam()); }

  static void ForEachModel(void (*test)(Twins&)) {
    for (const auto& [model, op] : FamilyModels()) {
      if (!op.spec.drafts) continue;
      SCOPED_TRACE(model);
      Twins twins(server(), model);
      test(twins);
      EXPECT_THAT(twins.drafter().Close(), IsOk());
    }
  }

  static SessionAppend Draft(const RawSession& session, int64_t position, int64_t count) {
    SessionAppend append = session.Append(position, count);
    append.draft = true;
    return append;
  }

  // A request to rewind from the session's current epoch and position.
  static client::SessionRewind Rewind(const RawSession& session, int64_t tokens) {
    const SessionInfo now = session.Get().value();
    return {.model = kModelWithDrafts,
            .session = session.id(),
            .epoch = now.epoch,
            .position = now.position,
            .request_id = client::NewRequestId(),
            .tokens = tokens};
  }
};
RONDO_ON_EACH_DEVICE(Drafts);

TEST_P(Drafts, TheNextAppendKeepsAnyPrefix) {
  ForEachModel([](Twins& twins) {
    int64_t rejected = 0;
    for (const int64_t count : {kLongestDraft, int64_t{3}}) {
      for (int64_t keep = 0; keep <= count; ++keep) {
        twins.Draft(count, keep, /*rewind=*/rejected);
        rejected = count - keep;
      }
    }
    twins.Draft(4, /*keep=*/1);
    twins.Append(1, /*rewind=*/3);
    twins.Draft(5, /*keep=*/2);
    twins.Append(kTwoSlices, /*rewind=*/3);
    twins.ExpectSameSnapshots();
  });
}

TEST_P(Drafts, WhateverFollowsARewindSeesOnlyWhatWasKept) {
  ForEachModel([](Twins& twins) {
    for (const int64_t next : {int64_t{1}, kTwoSlices, kLongestDraft}) {
      twins.Draft(7, /*keep=*/2);
      EXPECT_THAT(twins.drafter().Rewind(3), IsOk());
      EXPECT_THAT(twins.drafter().Export(), IsOk());
      EXPECT_THAT(twins.drafter().Append({}), IsOk());
      EXPECT_THAT(twins.drafter().Rewind(2), IsOk());
      twins.ExpectSameSnapshots();
      twins.Append(next);
      twins.ExpectSameSnapshots();
    }
  });
}

TEST_P(Drafts, ManySessionsDraftInOneMessageOnAStream) {
  constexpr int kSessions = 5;
  constexpr int kDraft = kSessions - 1;
  std::vector<Twins> all;
  all.reserve(kSessions);
  for (int i = 0; i < kSessions; ++i) all.emplace_back(server(), "ssd-bf16");

  // Session i keeps i tokens of each draft. All rounds are sent before any is received.
  client::Pipeline pipeline(server().client());
  std::vector<std::vector<Step>> rounds(4);
  for (std::vector<Step>& steps : rounds) {
    for (int i = 0; i < kSessions; ++i) {
      steps.push_back({.session = &all[i].drafter(),
                       .inputs = all[i].Fresh(kDraft),
                       .draft = true,
                       .rewind = &steps == &rounds.front() ? 0 : kDraft - i});
    }
    pipeline.Send(steps);
  }
  for (const std::vector<Step>& steps : rounds) {
    const std::vector<AppendResult> results = pipeline.Receive();
    for (int i = 0; i < kSessions; ++i) all[i].Keep(steps[i].inputs, i, Output(results[i]));
  }
  for (int i = 0; i < kSessions; ++i) {
    EXPECT_THAT(all[i].drafter().Rewind(kDraft - i), IsOk());
    all[i].ExpectSameSnapshots();
  }
}

TEST_P(Drafts, RetriesAndLateDuplicatesNeverRunAgain) {
  const RawSession session(server(), kModelWithDrafts);
  const SessionAppend draft = Draft(session, 0, 6);
  const std::string drafted = Output(session.Send(draft));

  // The position comes back to 6, so only the epoch tells this append from its duplicates.
  SessionAppend redraft = Draft(session, 6, 6);
  redraft.rewind = 6;
  const std::vector<AppendResult> twice = server().client().Append({{redraft, redraft}});
  ASSERT_THAT(twice, Each(IsOk()));
  EXPECT_NE(twice[0].epoch, draft.epoch);

  const client::SessionRewind rewind = Rewind(session, 2);
  const SessionInfo rewound = server().client().Rewind(rewind).value();
  EXPECT_EQ(rewound.position, 4);
  EXPECT_EQ(rewound.rewindable_tokens, 4);
  ASSERT_THAT(server().client().Rewind(Rewind(session, 4)), IsOk());

  EXPECT_EQ(server().client().Rewind(rewind).value().epoch, rewound.epoch);
  for (const AppendResult& retry : {twice[1], session.Send(redraft)}) {
    EXPECT_TRUE(retry.replayed);
    EXPECT_EQ(retry.epoch, twice[0].epoch);
    EXPECT_TRUE(Output(retry) == Output(twice[0]));
  }
  EXPECT_TRUE(Output(session.Send(draft)) == drafted);
  EXPECT_THAT(session.Send(session.Append(0, 1)), IsRefused(Reason::kWrongEpoch));
  EXPECT_TRUE(session.Export() == RawSession(server(), kModelWithDrafts).Export());
  EXPECT_THAT(session.Close(), IsOk()) << "a close may name the epoch from before the rewinds";
}

TEST_P(Drafts, RefusalsChangeNothing) {
  const RawSession session(server(), kModelWithDrafts);
  const client::Client& client = server().client();
  EXPECT_THAT(client.Rewind(Rewind(session, 1)), IsRefused(Reason::kBeyondDraft, "no draft"));
  ASSERT_THAT(session.Send(session.Append(0, 5)), IsOk());
  ASSERT_THAT(session.Send(Draft(session, 5, 3)), IsOk());
  const auto before = session.Export();

  EXPECT_THAT(session.Send(Draft(session, 8, 9)),
              IsRefused(Reason::kTooLarge, "max_draft_tokens (8)"));
  EXPECT_THAT(session.Send(Draft(session, 8, 0)), IsRefused(Reason::kBadRequest, "one token"));
  EXPECT_THAT(client.Rewind(Rewind(session, 4)), IsRefused(Reason::kBeyondDraft, "only 3 left"));
  EXPECT_THAT(client.Rewind(Rewind(session, -1)), IsRefused(Reason::kBadRequest, "count"));
  EXPECT_THAT(client.Rewind({.model = "absent"}), IsRefused(Reason::kUnknownModel));

  const OperatorSpec& spec = server().op(kModelWithDrafts).spec;
  Tokens bad(spec, 2, /*seed=*/1);
  bad.Set(Role::kGate, 1, 0, 1);
  const Inputs bad_inputs(spec, bad);
  SessionAppend spoiled = session.Append(8, 2);
  spoiled.rewind = 2;
  spoiled.inputs = bad_inputs.views();
  EXPECT_THAT(session.Send(spoiled), IsRefused(Reason::kBadValue));

  EXPECT_EQ(session.Get().value().epoch, spoiled.epoch);
  EXPECT_EQ(session.Get().value().rewindable_tokens, 3);
  EXPECT_TRUE(session.Export() == before);
}

TEST_P(Drafts, AStepBehindARefusedRewindIsRefusedToo) {
  Twins twins(server(), kModelWithDrafts);
  Session* const session = &twins.drafter();
  twins.Draft(2, /*keep=*/2);
  const std::vector<Step> steps = {{.session = session, .inputs = twins.Fresh(3), .rewind = 3},
                                   {.session = session, .inputs = twins.Fresh(1)}};
  EXPECT_THAT(client::AppendAll(server().client(), steps),
              ElementsAre(IsRefused(Reason::kBeyondDraft), IsRefused(Reason::kWrongEpoch)));
  twins.Append(1);
}

TEST_P(Drafts, CanBeTurnedOffForAModel) {
  EXPECT_EQ(server().Model(kModelWithDrafts).max_draft_tokens, kLongestDraft);
  EXPECT_EQ(server().Model(kModelWithoutDrafts).max_draft_tokens, 0);
  const RawSession session(server(), kModelWithoutDrafts);
  EXPECT_THAT(session.Send(Draft(session, 0, 1)),
              IsRefused(Reason::kBadRequest, "drafts to false"));
  EXPECT_THAT(session.Send(session.Append(0, 1)), IsOk());
}

TEST_P(Drafts, AreCountedOnce) {
  const auto count = [](const char* name) {
    return server().Metric(name, {R"(model="kda-fp32")"});
  };
  const double drafted = count("rondo_draft_tokens_total");
  const double rewound = count("rondo_rewound_tokens_total");
  const RawSession session(server(), kModelWithDrafts);
  const SessionAppend draft = Draft(session, 0, 5);
  ASSERT_THAT(server().client().Append({{draft, draft}}), Each(IsOk()));
  const client::SessionRewind rewind = Rewind(session, 2);
  for (int attempt = 0; attempt < 2; ++attempt)
    ASSERT_THAT(server().client().Rewind(rewind), IsOk());
  EXPECT_EQ(count("rondo_draft_tokens_total") - drafted, 5);
  EXPECT_EQ(count("rondo_rewound_tokens_total") - rewound, 2);
}

TEST_P(Drafts, TheCommandDraftsAndRewinds) {
  const TemporaryFolder folder;
  const std::string input = folder / "input";
  const std::string id = client::NewRequestId();
  const auto run = [&](std::vector<std::string> arguments) {
    arguments.insert(arguments.end(), {"--model", kModelWithDrafts, "--session", id});
    return server().Command(arguments);
  };
  const auto draft = [&](const std::string& output, const std::string& split = "8") {
    return run(
        {"append", "--draft", "--input", input, "--output", folder / output, "--split", split});
  };
  ASSERT_THAT(run({"sample", "--tokens", "4", "--output", input}), Succeeds());
  EXPECT_THAT(run({"rewind", "--tokens", "1"}), FailsWith("NOT_FOUND", "unknown"));
  EXPECT_THAT(draft("cut", "2"), FailsWith("INVALID_ARGUMENT", "one message"));

  EXPECT_THAT(draft("first"), Prints("position 4"));
  EXPECT_THAT(run({"rewind", "--tokens", "1"}), Prints("position 3"));
  EXPECT_THAT(run({"rewind", "--tokens", "1", "--position", "4"}),
              FailsWith("FAILED_PRECONDITION", "position 3"));
  EXPECT_THAT(run({"rewind", "--tokens", "4"}), FailsWith("FAILED_PRECONDITION", "draft"));
  EXPECT_THAT(run({"status"}), Prints("3 rewindable"));
  EXPECT_THAT(run({"rewind", "--tokens", "3"}), Prints("position 0"));
  EXPECT_THAT(draft("second"), Prints("position 4"));
  EXPECT_TRUE(ReadFile(folder / "first") == ReadFile(folder / "second"));
}

}  // namespace
}  // namespace rondo::test
