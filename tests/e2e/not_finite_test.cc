// A result that is not finite is an error, and any state that can be exported can be imported.
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "client/snapshot.h"
#include "tests/e2e/harness/checked_session.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test::not_finite {
namespace {

using client::Readout;
using client::Reason;

class NotFinite : public DeviceTest {
 protected:
  const TestServer& server() const { return SharedServer(GetParam()); }

  // A session whose state has this value throughout.
  client::Session ImportConstant(const std::string& model, float value) const {
    const client::ModelInfo info = server().Model(model);
    std::vector<client::Tensor> state;
    state.reserve(info.state.size());
    for (const client::TensorInfo& tensor : info.state) {
      state.push_back(Constant(tensor.name, tensor.shape, value));
    }
    return client::Session::Import(server().client(), info, client::NewRequestId(),
                                   client::PackState(client::ViewsOf(state)).value())
        .value();
  }

  static client::Tensor Constant(const std::string& name, const Shape& shape, float value) {
    const std::vector<float> values(NumElements(shape), value);
    return {.name = name,
            .dtype = DType::kFp32,
            .shape = shape,
            .data = {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}};
  }
};
RONDO_ON_EACH_DEVICE(NotFinite);

TEST_P(NotFinite, ATokenOf1e20FailsAndLeavesTheSessionAsItWas) {
  for (const std::string model : {"gla-fp32", "ssd-bf16"}) {
    CheckedSession checked(server(), model);
    const OperatorSpec& spec = checked.spec();
    checked.Append(Tokens(spec, 3, 1));
    for (const int64_t count : {1, 8, 130}) {
      // With a query of 0, the output may be finite although the last token overflows the state.
      for (const float query : {1.0F, 0.0F}) {
        Tokens tokens(spec, count, 2);
        tokens.Fill(Role::kQuery, count - 1, query);
        if (IsStateSpace(spec.family)) tokens.Fill(Role::kGate, count - 1, 5);
        for (const Role role : {Role::kKey, Role::kValue}) tokens.Fill(role, count - 1, 1e20);
        EXPECT_THAT(checked.session().Append(Inputs(spec, tokens).views()),
                    IsRefused(Reason::kNotFinite, "as it was"))
            << model << " " << count << " " << query;
      }
    }
    checked.Append(Tokens(spec, 2, 3));
    checked.CheckState();
  }
}

TEST_P(NotFinite, ALayersFirstAppendFailsAndOpensNoSession) {
  client::Session session = server().NewSession("mamba2-layer");
  const client::Tensor hidden = Constant("hidden", {1, 64}, 1e20);
  EXPECT_THAT(session.Append({{hidden.view()}}), IsRefused(Reason::kNotFinite));
  EXPECT_THAT(server().client().GetSession("mamba2-layer", session.id()),
              IsRefused(Reason::kUnknownSession));
}

TEST_P(NotFinite, ADraftCommitsAndCanBeTakenBack) {
  CheckedSession checked(server(), "gla-fp32");
  checked.Append(Tokens(checked.spec(), 3, 1));
  Tokens tokens(checked.spec(), 2, 2);
  for (const Role role : {Role::kKey, Role::kValue}) tokens.Fill(role, 1e20);
  client::Session& session = checked.session();
  EXPECT_THAT(session.Append(Inputs(checked.spec(), tokens).views(), {.draft = true}),
              IsRefused(Reason::kNotFinite, "have committed"));
  EXPECT_THAT(session.Export(), IsRefused(Reason::kNotFinite, "cannot be exported"));
  ASSERT_THAT(session.Rewind(2), IsOk());
  checked.CheckState();
}

// The state is fp32, so it stays finite, and the session can go on.
TEST_P(NotFinite, AnOutputBeyondFp16FailsOnlyItsOwnDecodeEvenInARetry) {
  const std::string model = "gla-fp16";
  const OperatorSpec spec = MakeSpec(Family::kGla, DType::kFp16, 1, 2, 32, 16);
  const TestServer own({.models = {{model, RandomOperator(spec, 1)}}}, GetParam());
  Tokens large(spec, 1, 1);
  for (const Role role : {Role::kQuery, Role::kKey, Role::kValue}) large.Fill(role, 1000);
  const Inputs bad(spec, large);
  const Inputs good(spec, Tokens(spec, 1, 1));
  // The server checks a small batch's outputs in one way, and a large batch's in another.
  for (const int count : {1, 400}) {
    std::vector<client::SessionAppend> appends(count);
    for (client::SessionAppend& append : appends) {
      append = {.model = model, .session = client::NewRequestId(), .open = true, .request_id = "1"};
    }
    const std::vector<client::AppendResult> opened = own.client().Append(appends);
    for (int index = 0; index < count; ++index) {
      appends[index].open = false;
      appends[index].epoch = opened[index].epoch;
      appends[index].request_id = "2";
      appends[index].inputs = (index == count / 2 ? bad : good).views();
    }
    for (int attempt = 0; attempt < 2; ++attempt) {
      const std::vector<client::AppendResult> results = own.client().Append(appends);
      EXPECT_THAT(results[count / 2], IsRefused(Reason::kNotFinite, "have committed"));
      EXPECT_EQ(results[count / 2].position, 1);
      EXPECT_THAT(results, testing::Contains(IsOk()).Times(count - 1));
    }
    const auto snapshot = own.client().ExportSession(model, appends[count / 2].session);
    EXPECT_THAT(own.client().ImportSession(model, client::NewRequestId(), snapshot.value()),
                IsOk());
    for (const client::SessionAppend& append : appends) {
      EXPECT_THAT(own.client().CloseSession(model, append.session, 0), IsOk());
    }
  }
}

TEST_P(NotFinite, ALanguageModelFailsWithEveryReadout) {
  for (const Readout readout :
       {Readout::kLogits, Readout::kLogProbabilities, Readout::kHidden, Readout::kNone}) {
    client::Session session = ImportConstant("mamba2", 3e38);
    std::vector<int32_t> ids(20);
    std::iota(ids.begin(), ids.end(), 0);
    const client::Progress prefill = session.AppendTokens(ids, {.readout = readout});
    EXPECT_THAT(prefill, IsRefused(Reason::kNotFinite, "as it was"));
    EXPECT_EQ(prefill.tokens + session.position(), 0);
    if (readout == Readout::kNone) continue;

    ids.resize(2);
    const client::Progress decode = session.AppendTokens(ids, {.readout = readout});
    EXPECT_THAT(decode, IsRefused(Reason::kNotFinite, "have committed"));
    EXPECT_EQ(decode.tokens, 2);
    EXPECT_EQ(session.position(), 2);
    EXPECT_THAT(session.Export(), IsRefused(Reason::kNotFinite));
  }
}

}  // namespace
}  // namespace rondo::test::not_finite
