// Bad requests and exhausted limits get a status that names the cause, and change nothing.
#include <cstddef>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "kernels/slot.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/raw_session.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using client::Reason;
using client::SessionAppend;
using client::TensorView;
using testing::Each;
using testing::ElementsAre;

constexpr char kModel[] = "kda-fp32";
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

TEST(BadRequest, MalformedAppends) {
  struct Case {
    Reason reason;
    std::string cause;
    void (*spoil)(SessionAppend&);
  };
  // The inputs are q, k, v, g and beta.
  const std::vector<Case> cases = {
      {Reason::kUnknownModel, "nope", [](auto& a) { a.model = "nope"; }},
      {Reason::kUnknownSession, "nope", [](auto& a) { a.session = "nope"; }},
      {Reason::kBadRequest, "session", [](auto& a) { a.session = ""; }},
      {Reason::kBadRequest, "256", [](auto& a) { a.session.assign(257, 's'); }},
      {Reason::kBadRequest, "256", [](auto& a) { a.session.assign(100'000, '/'); }},
      {Reason::kBadRequest, "request_id", [](auto& a) { a.request_id = ""; }},
      {Reason::kBadRequest, "64", [](auto& a) { a.request_id.assign(65, 'r'); }},
      {Reason::kBadRequest, "open", [](auto& a) { a.open = true; }},
      {Reason::kWrongEpoch, "epoch", [](auto& a) { ++a.epoch; }},
      {Reason::kWrongPosition, "position", [](auto& a) { a.position = -1; }},
      {Reason::kBadTensor, "beta", [](auto& a) { a.inputs.pop_back(); }},
      {Reason::kBadTensor, "gamma", [](auto& a) { a.inputs[3].name = "gamma"; }},
      {Reason::kBadTensor, "beta", [](auto& a) { a.inputs.push_back(a.inputs[4]); }},
      {Reason::kBadTensor, "fp32", [](auto& a) { a.inputs[0].dtype = DType::kBf16; }},
      {Reason::kBadTensor, "shape", [](auto& a) { a.inputs[0].shape = {}; }},
      {Reason::kBadTensor, "shape", [](auto& a) { a.inputs[2].shape.push_back(1); }},
      {Reason::kBadTensor, "shape",
       [](auto& a) { std::swap(a.inputs[2].shape[1], a.inputs[2].shape[2]); }},
      {Reason::kBadTensor, "bytes",
       [](auto& a) { a.inputs[1].data = a.inputs[1].data.subspan(1); }},
      {Reason::kBadTensor, "beta",
       [](auto& a) { a.inputs[4] = client::SliceTokens(a.inputs, 0, 1)[4]; }},
      {Reason::kBadTensor, "",
       [](auto& a) {
         for (TensorView& input : a.inputs) input.shape[0] = -input.shape[0];
       }},
      {Reason::kBadTensor, "",  // In 64 bits, these shapes would give the same sizes.
       [](auto& a) {
         for (TensorView& input : a.inputs) input.shape[0] += int64_t{1} << 62;
       }},
  };

  const RawSession session(SharedServer(), kModel);
  ASSERT_THAT(session.Send(session.Append(0, 3)), IsOk());
  const auto before = session.Export();
  for (size_t i = 0; i < cases.size(); ++i) {
    for (const int64_t count : {2, 20}) {
      SessionAppend append = session.Append(3, count);
      cases[i].spoil(append);
      EXPECT_THAT(session.Send(append), IsRefused(cases[i].reason, cases[i].cause)) << "case " << i;
    }
  }
  EXPECT_TRUE(session.Export() == before);
  EXPECT_THAT(session.Send(session.Append(3, 1)), IsOk());
}

TEST(BadRequest, ValuesThatAreNotFinite) {
  for (const auto& [model, op] : FamilyModels()) {
    CheckedSession session(SharedServer(), model, RandomState(op.spec, 1));
    const std::vector<float> before = session.CheckState();
    for (const InputTensor& input : InputTensors(op.spec)) {
      for (const auto& [count, value] : {std::pair(1, kNan), {8, kInfinity}, {130, -kInfinity}}) {
        Tokens tokens(op.spec, count, 1);
        tokens.Set(input.role, count - 1, NumElements(input.shape) - 1, value);
        EXPECT_THAT(session.session().Append(Inputs(op.spec, tokens).views()),
                    IsRefused(Reason::kBadValue, std::string(input.name)))
            << model;
      }
    }
    EXPECT_EQ(session.CheckState(), before) << model;
  }
}

TEST(BadRequest, RefusedOpenLeavesNoSession) {
  const OperatorSpec& spec = SharedServer().op("diagonal-fp32").spec;
  Tokens tokens(spec, 1, 1);
  tokens.Set(Role::kGate, 0, 0, -0.25);
  client::Session session = SharedServer().NewSession("diagonal-fp32");
  EXPECT_THAT(session.Append(Inputs(spec, tokens).views()), IsRefused(Reason::kBadValue, "-0.25"));
  EXPECT_THAT(session.Export(), IsRefused(Reason::kUnknownSession));
}

TEST(SessionIds, AnyUtf8NamesItsOwnSession) {
  const client::Client& client = SharedServer().client();
  const Inputs text(SharedServer().op(kModel).spec, Tokens(SharedServer().op(kModel).spec, 20, 1));
  std::string longest;
  while (longest.size() < 256) longest += "é";
  const std::vector<std::string> ids = {"ünï/çödé 会话 🎵",
                                        "two\nlines",
                                        "../up/a/folder",
                                        "a/b",
                                        "a%2Fb",
                                        " ",
                                        "\"{}\"%s",
                                        longest,
                                        std::string("nul\0a", 5),
                                        std::string("nul\0b", 5)};
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    client::Session session(client, SharedServer().Model(kModel), ids[i]);
    EXPECT_THAT(session.Append(text.Slice(0, i)), IsOk()) << ids[i];
  }
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    EXPECT_EQ(client.ExportSession(kModel, ids[i]).value().position, i);
    EXPECT_THAT(client.GetSession("gdn-fp32", ids[i]), IsRefused(Reason::kUnknownSession));
    EXPECT_THAT(client.CloseSession(kModel, ids[i], 0), IsOk());
    EXPECT_THAT(client.GetSession(kModel, ids[i]), IsRefused(Reason::kSessionClosed));
  }
}

TEST(Limits, OversizedMessagesAreRefused) {
  const TestServer server(
      SmallConfig({{"max_message_bytes", 1 << 16}, {"max_appends_per_message", 3}}));
  const int64_t longest = server.Model("m").max_append_tokens;
  const RawSession session(server, "m", 10 * longest);
  const auto before = session.Export();

  EXPECT_THAT(session.Send(session.Append(0, 10 * longest)),
              IsRefused(Reason::kTooLarge, "max_message_bytes"));
  const std::vector<SessionAppend> four = {session.Append(0, 1), session.Append(1, 1),
                                           session.Append(2, 1), session.Append(3, 1)};
  EXPECT_THAT(server.client().Append(four),
              Each(IsRefused(Reason::kTooLarge, "max_appends_per_message")));
  EXPECT_TRUE(session.Export() == before);
  EXPECT_THAT(session.Send(session.Append(0, longest)), IsOk());
}

TEST(Limits, StateLargerThanAMessageMovesInParts) {
  const Operator op = RandomOperator(MakeSpec(Family::kGla, DType::kBf16, 1, 3, 256, 512), 1);
  const TestServer server({.models = {{"m", op}}, .limits = {{"max_message_bytes", 1 << 16}}});
  const std::vector<float> state = RandomState(op.spec, 1);
  EXPECT_TRUE(CheckedSession(server, "m", state).CheckState() == state);
}

TEST(Limits, FullPoolRefusesNewSessionsAndServesTheRest) {
  const OperatorSpec spec = SmallConfig().models.at("m").spec;
  const TestServer server(
      SmallConfig({{"state_pool_bytes", 3 * SlotBytes(spec)}, {"prefill_slots", 1}}));
  ASSERT_EQ(server.Model("m").session_capacity, 2);
  const RawSession first(server, "m");
  const RawSession second(server, "m");

  client::Session third = server.NewSession("m");
  EXPECT_THAT(third.Append({}), IsRefused(Reason::kPoolFull, "state_pool_bytes"));
  const client::Snapshot snapshot = server.client().ExportSession("m", first.id()).value();
  EXPECT_THAT(server.client().ImportSession("m", "fourth", snapshot), IsRefused(Reason::kPoolFull));
  const std::vector<SessionAppend> prefills = {first.Append(0, 200), second.Append(0, 200)};
  EXPECT_THAT(server.client().Append(prefills), Each(IsOk()));
  EXPECT_TRUE(first.Export() == second.Export());

  ASSERT_THAT(first.Close(), IsOk());
  EXPECT_THAT(third.Append({}), IsOk());
}

TEST(Limits, FullQueuesRefuseAtOnce) {
  const TestServer server(
      SmallConfig({{"max_queued_appends", 3}, {"max_queued_appends_per_session", 2}}));
  const RawSession a(server, "m");
  const RawSession b(server, "m");
  const std::vector<SessionAppend> appends = {a.Append(0, 1), a.Append(1, 1), a.Append(2, 1),
                                              b.Append(0, 1), b.Append(1, 1), b.Append(2, 1)};
  EXPECT_THAT(
      server.client().Append(appends),
      ElementsAre(IsOk(), IsOk(), IsRefused(Reason::kOverloaded, "max_queued_appends_per_session"),
                  IsOk(), IsRefused(Reason::kOverloaded, "max_queued_appends"),
                  IsRefused(Reason::kWrongPosition)));

  // A client that retries gets all of them through.
  EXPECT_THAT(client::Client(server.address()).Append(appends), Each(IsOk()));
  EXPECT_EQ(a.Export().first, 3);
  EXPECT_TRUE(a.Export() == b.Export());
}

TEST(Limits, OnlyIdleSessionsExpireAndTheySaySo) {
  const TestServer server(
      SmallConfig({{"idle_timeout_seconds", 0.001}, {"prefill_slice_tokens", 64}}));
  const OperatorSpec& spec = server.op("m").spec;
  const Inputs busy_work(spec, Tokens(spec, 16'000, 1));
  client::Session session = server.NewSession("m");
  ASSERT_THAT(session.Append(busy_work.views()), IsOk());

  ASSERT_TRUE(Eventually([&] { return !server.client().GetSession("m", session.id()).ok(); }));
  EXPECT_THAT(session.Append(busy_work.Slice(0, 1)), IsRefused(Reason::kSessionExpired, "idle"));
  EXPECT_THAT(session.Export(), IsRefused(Reason::kSessionExpired));
  EXPECT_TRUE(Eventually([&] { return server.Model("m").live_sessions == 0; }));
}

}  // namespace
}  // namespace rondo::test
