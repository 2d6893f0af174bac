// Inputs that broke other systems, on the decode and the prefill path. Two more, a sudden strong
// decay and a repeated key, are kda-decay-cliff and gdn-repeated-key in tests/data/vectors. A
// session that is busy past its idle timeout is in refusals_test.cc.
#include <cmath>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "kernels/slot.h"
#include "tests/e2e/harness/checked_session.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using client::Reason;
using testing::Each;
using testing::FloatNear;

// Piece lengths for CheckedSession::Append: token by token, or all at once.
constexpr int64_t kDecode = 1;
constexpr int64_t kPrefill = 0;

bool TakesLogDecay(const OperatorSpec& spec) {
  return !IsStateSpace(spec.family) && !HasVectorState(spec.family) && spec.gate == Gate::kLog;
}

std::vector<float> Constant(const OperatorSpec& spec, float value) {
  std::vector<float> state(NumElements(StateShape(spec)), value);
  return state;
}

// Tokens that add nothing to a state, and only decay it.
Tokens DecayOnlyTokens(const OperatorSpec& spec, int64_t count, float gate) {
  Tokens tokens(spec, count, 1);
  tokens.Fill(Role::kValue, 0);
  tokens.Fill(Role::kGate, gate);
  return tokens;
}

// Sends the sessions' tokens in one message, so that they can share a batch.
class SharedMessage {
 public:
  void Add(CheckedSession& session, const Tokens& tokens) {
    parts_.push_back({&session, tokens, Inputs(session.spec(), tokens)});
  }

  std::vector<client::AppendResult> Send(const TestServer& server) {
    std::vector<client::Step> steps;
    steps.reserve(parts_.size());
    for (const Part& part : parts_)
      steps.push_back({&part.session->session(), part.inputs.views()});
    return client::AppendAll(server.client(), steps);
  }

  void SendAndCheck(const TestServer& server) {
    const std::vector<client::AppendResult> results = Send(server);
    for (size_t i = 0; i < parts_.size(); ++i)
      parts_[i].session->Check(parts_[i].tokens, results[i]);
  }

 private:
  struct Part {
    CheckedSession* session;
    Tokens tokens;
    Inputs inputs;
  };

  std::vector<Part> parts_;
};

class Pitfalls : public DeviceTest {
 protected:
  static TestServer& server() { return SharedServer(GetParam()); }

  static void ForEachFamily(const auto& test) {
    for (const auto& [model, op] : FamilyModels()) {
      SCOPED_TRACE(model);
      test(model, op.spec);
    }
  }

  static void CheckOnBothPaths(const std::string& model, const Tokens& tokens) {
    for (const int64_t piece : {kDecode, kPrefill}) {
      CheckedSession session(server(), model, RandomState(server().op(model).spec, 1));
      session.Append(tokens, piece);
      session.CheckState();
    }
  }

  // The state after the tokens, starting from a state of all ones.
  static std::vector<float> DecayOnes(const std::string& model, const Tokens& tokens,
                                      int64_t piece) {
    CheckedSession session(server(), model, Constant(server().op(model).spec, 1));
    session.Append(tokens, piece);
    return session.CheckState();
  }
};
RONDO_ON_EACH_DEVICE(Pitfalls);

TEST_P(Pitfalls, StrongDecayStaysFinite) {
  ForEachFamily([](const std::string& model, const OperatorSpec& spec) {
    for (const float strength : {5.0F, 26.0F, 316.0F, 1e4F}) {
      SCOPED_TRACE(strength);
      Tokens tokens(spec, 64, 2);
      const float gate = HasVectorState(spec.family) ? 1 - std::exp(-strength) : strength;
      tokens.Fill(Role::kGate, TakesLogDecay(spec) ? -gate : gate);
      // Steps this large would rotate by more turns than fp32 can count precisely.
      if (IsTrapezoidal(spec.family)) tokens.Fill(Role::kAngle, 0);
      CheckOnBothPaths(model, tokens);
    }
  });
}

TEST_P(Pitfalls, GatesOfExactlyZero) {
  ForEachFamily([](const std::string& model, const OperatorSpec& spec) {
    const float no_decay = TakesLogDecay(spec) || HasVectorState(spec.family) ? 0 : -1e4;
    Tokens tokens(spec, 70, 3);
    for (int64_t token = 0; token < 70; token += 2) tokens.Fill(Role::kGate, token, no_decay);
    CheckOnBothPaths(model, tokens);
    tokens.Fill(Role::kGate, no_decay);
    CheckOnBothPaths(model, tokens);
  });
}

TEST_P(Pitfalls, PositiveGateIsRefused) {
  ForEachFamily([](const std::string& model, const OperatorSpec& spec) {
    if (!TakesLogDecay(spec) && !HasVectorState(spec.family)) return;
    CheckedSession session(server(), model, RandomState(spec, 1));
    const std::vector<float> before = session.CheckState();
    for (const int64_t count : {1, 300}) {
      Tokens tokens(spec, count, 4);
      tokens.Set(Role::kGate, count - 1, 0, 176);
      EXPECT_THAT(session.session().Append(Inputs(spec, tokens).views()),
                  IsRefused(Reason::kBadValue, "176"));
      EXPECT_EQ(session.CheckState(), before);
    }
  });
}

TEST_P(Pitfalls, StateKeepsMoreThanSixteenBits) {
  for (const int64_t piece : {kDecode, kPrefill}) {
    // 0.999 to the power of 1000 is 0.3677. Rounding the gate to bf16 makes that 0.3681.
    for (const auto& [model, expected] :
         {std::pair("simple_gla-fp32", 0.3677F), {"simple_gla-bf16", 0.3681F}}) {
      const Tokens tokens = DecayOnlyTokens(server().op(model).spec, 1000, std::log(0.999F));
      EXPECT_THAT(DecayOnes(model, tokens, piece), Each(FloatNear(expected, 2e-4))) << model;
    }
  }
}

TEST_P(Pitfalls, BetaIsNotRounded) {
  for (const auto& [model, count] :
       {std::pair("kda-fp32", 1), {"kda-fp32", 20}, {"gdn-fp32", 1}, {"kda-bf16", 1}}) {
    Tokens tokens = DecayOnlyTokens(server().op(model).spec, count, 0);
    tokens.Fill(Role::kKey, 0);
    tokens.Fill(Role::kBeta, 0.5);
    tokens.Set(Role::kKey, 0, 0, 1);
    tokens.Set(Role::kValue, 0, 0, 1);
    CheckedSession session(server(), model);
    session.Append(tokens);
    EXPECT_NEAR(session.CheckState().front(), 0.622459, 2e-6) << model;  // sigmoid(0.5)
  }
}

TEST_P(Pitfalls, NeighboursGatesLeaveThisStateAlone) {
  for (const std::string model :
       {"gla-fp32", "simple_gla-fp32", "ssd-unit-fp32", "ssd-unit-bf16"}) {
    const OperatorSpec& spec = server().op(model).spec;
    const auto gate = [&](float g) { return TakesLogDecay(spec) ? g : std::log(std::expm1(-g)); };
    CheckedSession fast(server(), model, Constant(spec, 1));
    CheckedSession slow(server(), model, Constant(spec, 1));
    SharedMessage batch;
    batch.Add(fast, DecayOnlyTokens(spec, 40, gate(-1)));
    batch.Add(slow, DecayOnlyTokens(spec, 100, gate(-0.01)));
    batch.SendAndCheck(server());
    const float margin = spec.dtype == DType::kFp32 ? 1e-4 : 5e-3;  // For the gate's rounding.
    EXPECT_THAT(slow.CheckState(), Each(FloatNear(0.3679, margin))) << model;
  }
}

TEST_P(Pitfalls, ContinuationUsesTheState) {
  ForEachFamily([](const std::string& model, const OperatorSpec& spec) {
    for (const int64_t piece : {1, 10, 15, 30}) {
      CheckedSession session(server(), model);
      session.Append(Tokens(spec, piece == 30 ? 60 : 15, 5), piece);
      session.CheckState();
    }
  });
}

TEST_P(Pitfalls, EmptyAppendAmongOthersChangesNothing) {
  ForEachFamily([](const std::string& model, const OperatorSpec& spec) {
    CheckedSession decoding(server(), model);
    CheckedSession empty(server(), model, RandomState(spec, 1));
    CheckedSession empty_and_new(server(), model);
    CheckedSession prefilling(server(), model);
    empty.Append(Tokens(spec, 3, 6), kDecode);
    const std::vector<float> before = empty.CheckState();
    SharedMessage batch;
    batch.Add(decoding, Tokens(spec, 1, 7));
    batch.Add(empty, Tokens(spec, 0, 0));
    batch.Add(empty_and_new, Tokens(spec, 0, 0));
    batch.Add(prefilling, Tokens(spec, 70, 8));
    batch.SendAndCheck(server());
    EXPECT_EQ(empty.CheckState(), before);
    EXPECT_THAT(empty_and_new.CheckState(), Each(0));
  });
}

TEST_P(Pitfalls, ResultsDoNotDependOnTheBatch) {
  for (const std::string model : {"kda-softplus-bf16", "ssd-bf16", "gdn-fp32", "diagonal-fp32"}) {
    const OperatorSpec& spec = server().op(model).spec;
    const Tokens tokens(spec, 364, 9);
    CheckedSession alone(server(), model);
    std::string expected = alone.Append(tokens.Slice(0, 300));
    expected += alone.Append(tokens.Slice(300, 64), kDecode);

    constexpr int kSessions = 62;
    constexpr int kWatched = 37;
    const Inputs inputs(spec, tokens);
    std::vector<client::Session> crowd;
    crowd.reserve(kSessions);
    const client::ModelInfo info = alone.session().model();
    for (int i = 0; i < kSessions; ++i)
      crowd.emplace_back(server().client(), info, client::NewRequestId());
    std::string got;
    for (int64_t first = 0; first < 364; first = crowd[kWatched].position()) {
      std::vector<client::Step> steps;
      steps.reserve(kSessions);
      for (int i = 0; i < kSessions; ++i) {
        steps.push_back({&crowd[i], i == kWatched
                                        ? inputs.Slice(first, first == 0 ? 300 : 1)
                                        : inputs.Slice(i, first == 0 ? 2 * i : 1 + i % 2)});
      }
      const std::vector<client::AppendResult> results = client::AppendAll(server().client(), steps);
      ASSERT_THAT(results, Each(IsOk()));
      got += results[kWatched].outputs.front().data;
    }
    EXPECT_TRUE(got == expected) << model;
    EXPECT_TRUE(crowd[kWatched].Export()->bytes == alone.session().Export()->bytes);
    for (const client::Session& session : crowd) EXPECT_THAT(session.Close(), IsOk());
  }
}

TEST_P(Pitfalls, ReusedSlotLeaksNothing) {
  const Operator op = FamilyModels().at("ssd-bf16");
  const TestServer one_session(
      {.models = {{"m", op}},
       .limits = {{"state_pool_bytes", 2 * SlotBytes(op.spec)}, {"prefill_slots", 1}}},
      GetParam());
  ASSERT_EQ(one_session.Model("m").session_capacity, 1);
  const auto run_fresh = [&](int64_t count) {
    CheckedSession session(one_session, "m");
    std::string outputs = session.Append(Tokens(op.spec, count, 10));
    return std::pair(outputs, session.CheckState());
  };
  const auto first_decode = run_fresh(1);
  const auto first_prefill = run_fresh(20);

  // Leaves huge values in the session's slot, the spare slot for prefills, and both their journals.
  const auto dirty_slots = [&] {
    CheckedSession huge(one_session, "m", Constant(op.spec, 1e30));
    Tokens tokens(op.spec, 26, 11);
    tokens.Fill(Role::kValue, 9e5);  // Above 1e6, the decodes would run as prefills.
    EXPECT_THAT(huge.session().Append(Inputs(op.spec, tokens).views(), {.split = {3, 20, 3}}),
                IsOk());
  };
  dirty_slots();
  EXPECT_TRUE(run_fresh(1) == first_decode);
  dirty_slots();
  EXPECT_TRUE(run_fresh(20) == first_prefill);
}

TEST_P(Pitfalls, SessionsOutsideTheBatchKeepTheirBits) {
  ForEachFamily([](const std::string& model, const OperatorSpec& spec) {
    std::deque<CheckedSession> sessions;
    for (int i = 0; i < 9; ++i) sessions.emplace_back(server(), model, RandomState(spec, i));
    const auto step = [&](int first, int count) {
      SharedMessage batch;
      for (int i = first; i < first + count; ++i) batch.Add(sessions[i], Tokens(spec, 1, i));
      batch.SendAndCheck(server());
    };
    const std::vector<float> idle = sessions[0].CheckState();
    step(1, 8);
    const std::vector<float> left_out = sessions[8].CheckState();
    step(1, 5);
    EXPECT_EQ(sessions[0].CheckState(), idle);
    EXPECT_EQ(sessions[8].CheckState(), left_out);
  });
}

TEST_P(Pitfalls, FirstAppendsOf1To17TokensBesideARunningDecode) {
  ForEachFamily([](const std::string& model, const OperatorSpec& spec) {
    CheckedSession running(server(), model, RandomState(spec, 1));
    for (int64_t length = 1; length <= 17; ++length) {
      CheckedSession starting(server(), model);
      SharedMessage batch;
      batch.Add(running, Tokens(spec, 1, length));
      batch.Add(starting, Tokens(spec, length, 100 + length));
      batch.SendAndCheck(server());
      starting.CheckState();
    }
    running.CheckState();
  });
}

TEST_P(Pitfalls, LengthsAroundAChunkBoundaryInOneMessage) {
  for (const std::string model : {"kda-fp32", "ssd-bf16"}) {
    const OperatorSpec& spec = server().op(model).spec;
    std::deque<CheckedSession> sessions;
    SharedMessage batch;
    for (const int64_t length : {1, 63, 64, 65, 1500}) {
      batch.Add(sessions.emplace_back(server(), model), Tokens(spec, length, length));
    }
    batch.SendAndCheck(server());
    for (CheckedSession& session : sessions) session.CheckState();
  }
}

// With so few heads, a GPU splits the tokens among thread blocks. The CPU runs them in slices.
TEST_P(Pitfalls, LongAppendToFewHeads) {
  for (const char* model : {"ssd-bf16", "kda-softplus-bf16"}) {
    CheckedSession session(SharedServer(GetParam()), model);
    session.Append(Tokens(session.spec(), 3, 1));
    session.Append(Tokens(session.spec(), 2500, 2));
    session.CheckState();
  }
}

TEST_P(Pitfalls, ImportedSessionGoesOnBitForBit) {
  ForEachFamily([](const std::string& model, const OperatorSpec& spec) {
    for (const int64_t count : {4, 70}) {
      CheckedSession original(server(), model);
      original.Append(Tokens(spec, 13, 12), 5);
      CheckedSession imported(server(), model, original.CheckState());
      const Tokens tokens(spec, count, 13);
      EXPECT_TRUE(original.Append(tokens) == imported.Append(tokens));
      EXPECT_EQ(original.CheckState(), imported.CheckState());
    }
  });
}

TEST_P(Pitfalls, SmallTimeStepsAreNotClamped) {
  for (const auto& [model, op] : UnitSsdModels()) {
    for (const int64_t piece : {kDecode, kPrefill}) {
      EXPECT_THAT(DecayOnes(model, DecayOnlyTokens(op.spec, 1000, -12), piece),
                  Each(FloatNear(0.9939, 2e-4)))
          << model;
    }
  }
}

TEST_P(Pitfalls, EveryHeadSizeWorks) {
  for (const auto& [model, op] : HeadSizeModels()) {
    SCOPED_TRACE(model);
    CheckOnBothPaths(model, Tokens(op.spec, 67, 14));
  }
}

// Finite inputs can still overflow a session's own state.
TEST_P(Pitfalls, OverflowStaysInItsOwnSession) {
  for (const std::string model : {"gla-fp32", "ssd-bf16"}) {
    const OperatorSpec& spec = server().op(model).spec;
    for (const int64_t count : {1, 33}) {
      Tokens huge(spec, count, 15);
      huge.Fill(Role::kKey, 1e38);
      huge.Fill(Role::kValue, 1e38);
      const Tokens ordinary(spec, count, 16);
      CheckedSession before(server(), model);
      CheckedSession overflowing(server(), model);
      CheckedSession after(server(), model);
      SharedMessage batch;
      batch.Add(before, ordinary);
      batch.Add(overflowing, huge);
      batch.Add(after, ordinary);
      const std::vector<client::AppendResult> results = batch.Send(server());
      EXPECT_THAT(results[1], IsRefused(client::Reason::kNotFinite));
      before.Check(ordinary, results[0]);
      after.Check(ordinary, results[2]);
      EXPECT_EQ(before.CheckState(), after.CheckState());
    }
  }
}

}  // namespace
}  // namespace rondo::test
