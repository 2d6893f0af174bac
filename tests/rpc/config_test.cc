#include "server/config/config.h"

#include <cmath>
#include <filesystem>
#include <limits>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "safetensors/safetensors.h"
#include "server/config/capacity.h"
#include "server/model/examples.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/model/random_checkpoint.h"
#include "tests/support/test_main.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::string_view kHeads =
    R"("dtype": "bf16", "key_heads": 1, "value_heads": 2, "key_dim": 16, "value_dim": 8)";
const std::string kGla = absl::StrCat(R"("family": "gla", )", kHeads);
const std::string kKda = absl::StrCat(R"("family": "kda", )", kHeads);
const std::string kSsd =
    absl::StrCat(R"("family": "ssd", "parameters": "p.safetensors", )", kHeads);

absl::StatusOr<Config> LoadFile(const std::filesystem::path& path, const Platform& platform = {}) {
  return LoadConfig(path, platform, [](std::string_view, int64_t, int64_t) {});
}

Operator OperatorOf(const absl::StatusOr<Config>& config) {
  return std::get<Operator>(config.value().models.at(0).program);
}

class ConfigTest : public testing::Test {
 protected:
  ConfigTest() { WriteParameters({{"A_log", {0, 1}}, {"dt_bias", {2, 3}}, {"D", {4, 5}}}); }

  void WriteParameters(const std::map<std::string, std::vector<float>>& parameters) {
    safetensors::Tensors tensors;
    for (const auto& [name, values] : parameters) {
      tensors[name] = {DType::kFp32, {std::ssize(values)}, std::as_bytes(std::span(values))};
    }
    ASSERT_TRUE(safetensors::Write(folder_ / "p.safetensors", tensors).ok());
  }

  absl::StatusOr<Config> LoadText(std::string_view json) {
    WriteFile(folder_ / "config.json", json);
    return LoadFile(folder_ / "config.json", platform_);
  }

  absl::StatusOr<Config> Load(std::string_view op, std::string_view limits = "") {
    return LoadText(absl::StrCat(R"({"models": [{"name": "m", "operator": {)", op,
                                 R"(}}], "limits": {)", limits, "}}"));
  }

  // Writes a random checkpoint to the folder `c`, and loads it as a model of this kind.
  absl::StatusOr<Config> LoadNetwork(std::string_view kind, std::string_view keys,
                                     std::string_view limits = "") {
    EXPECT_TRUE(RandomCheckpoint(CheckpointSpec{}).Write(folder_ / "c").ok());
    return LoadText(absl::StrCat(R"({"models": [{"name": "m", ")", kind, R"(": {"checkpoint": "c")",
                                 keys, R"(}}], "limits": {)", limits, "}}"));
  }

  absl::StatusOr<Capacity> Plan(std::string_view limits) {
    Config config = Load(kGla, limits).value();
    if (config.limits.state_pool_bytes == 0) config.limits.state_pool_bytes = kGiB;
    return PlanCapacity(config);
  }

  static std::string ErrorOf(const auto& result) { return std::string(result.status().message()); }

  Platform platform_;
  const TemporaryFolder folder_;
};

TEST_F(ConfigTest, ReadsTheConfigOfEveryVector) {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(DataFolder() / "vectors")) {
    if (!entry.is_directory()) continue;
    const absl::StatusOr<Config> config = LoadFile(entry.path() / "config.json");
    ASSERT_TRUE(config.ok()) << config.status();
    EXPECT_EQ(config->models.at(0).name, entry.path().filename());
    ++count;
  }
  EXPECT_GT(count, 0);
}

TEST_F(ConfigTest, ReadsOptionsAndParameters) {
  const OperatorSpec kda =
      OperatorOf(Load(kKda + R"(, "gate": "log", "q_scale": 0.5, "beta_scale": 2)")).spec;
  EXPECT_EQ(kda.q_scale, 0.5);
  EXPECT_EQ(kda.beta_scale, 2);
  EXPECT_EQ(OperatorOf(Load(kGla)).spec.q_scale, 0.25);

  const Operator ssd = OperatorOf(Load(kSsd + R"(, "dt_limit": [0.25, 0.5])"));
  EXPECT_EQ(ssd.spec.dt_min, 0.25);
  EXPECT_EQ(ssd.spec.dt_max, 0.5);
  EXPECT_THAT(ssd.parameters.a_log, ElementsAre(0, 1));
  EXPECT_THAT(ssd.parameters.dt_bias, ElementsAre(2, 3));
  EXPECT_THAT(ssd.parameters.d, ElementsAre(4, 5));
}

TEST_F(ConfigTest, EverySpellingOfNoDtLimitMeansNone) {
  for (const char* limit : {"", R"(, "dt_limit": null)", R"(, "dt_limit": [0, "Infinity"])",
                            R"(, "dt_limit": [0, 1e308])"}) {
    EXPECT_TRUE(std::isinf(OperatorOf(Load(kSsd + limit)).spec.dt_max)) << limit;
  }
}

TEST_F(ConfigTest, DraftsAreOnUnlessTurnedOffToSaveMemory) {
  const OperatorSpec on = OperatorOf(Load(kGla)).spec;
  const OperatorSpec off = OperatorOf(Load(kGla + R"(, "drafts": false)")).spec;
  EXPECT_TRUE(on.drafts);
  EXPECT_FALSE(off.drafts);
  EXPECT_LT(SlotBytes(off), SlotBytes(on));
}

TEST_F(ConfigTest, SkipsAByteOrderMark) {
  EXPECT_EQ(LoadText(absl::StrCat("\xEF\xBB\xBF", R"({"models": [{"name": "m", "operator": {)",
                                  kGla, "}}]}"))
                .status(),
            absl::OkStatus());
}

TEST_F(ConfigTest, AFolderNamedInLatin1NamesItsModelInUtf8) {
  EXPECT_EQ(DefaultModelName("/models/caf\xE9"), "café");
  EXPECT_EQ(DefaultModelName("/models/café"), "café");
}

TEST_F(ConfigTest, ByDefaultSessionsAreSavedAndHaveNoTimeout) {
  const Limits limits = Load(kGla).value().limits;
  EXPECT_EQ(limits.save_interval, absl::Minutes(1));
  EXPECT_EQ(limits.idle_timeout, std::nullopt);
}

TEST_F(ConfigTest, AnIdleTimeoutOfZeroMeansNever) {
  EXPECT_EQ(Load(kGla, R"("idle_timeout_seconds": 0)").value().limits.idle_timeout,
            absl::InfiniteDuration());
  EXPECT_EQ(Load(kGla, R"("idle_timeout_seconds": 0.25)").value().limits.idle_timeout,
            absl::Milliseconds(250));
}

TEST_F(ConfigTest, NamesWhatIsWrongWithTheFile) {
  EXPECT_THAT(ErrorOf(LoadFile(folder_ / "absent.json")), HasSubstr("absent.json: cannot be read"));
  EXPECT_THAT(ErrorOf(LoadFile(folder_.path())), HasSubstr("cannot be read"));
  EXPECT_THAT(ErrorOf(LoadText("{")), HasSubstr("is not JSON"));
  EXPECT_THAT(ErrorOf(LoadText("{}")), HasSubstr("at least one model"));
  EXPECT_THAT(ErrorOf(LoadText(R"({"models": [{"name": "m"}]})")),
              HasSubstr("operator, layer or language_model is missing"));
  EXPECT_THAT(ErrorOf(LoadText(R"({"models": [{"name": "a\nb"}]})")), HasSubstr("name must be"));
  const std::string model = absl::StrCat(R"({"name": "m", "operator": {)", kGla, "}}");
  EXPECT_THAT(ErrorOf(LoadText(absl::StrCat(R"({"models": [)", model, ",", model, "]}"))),
              HasSubstr("models[1] ('m'): name is a duplicate"));
}

TEST_F(ConfigTest, NamesWhatIsWrongWithAnOperator) {
  const std::string mamba3 = absl::StrCat(R"("family": "mamba3", "gate": "softplus", )", kHeads);
  const std::string gla = R"("family": "gla", "dtype": "fp16", )";
  const std::pair<std::string, std::string> cases[] = {
      {R"("family": "lstm")", "family is 'lstm', but must be one of kda, gdn"},
      {R"("family": "gla")", "dtype is missing"},
      {kGla + R"(, "heads": 2)", "'heads'"},
      {gla + R"("key_heads": 1)", "value_heads is missing"},
      {gla + R"("key_heads": 4294967297)", "key_heads must be from 1 to"},
      {gla + R"("key_heads": 1, "value_heads": 1, "key_dim": 513)",
       "key_dim must be from 1 to 512"},
      {gla + R"("key_heads": 2, "value_heads": 3, "key_dim": 8, "value_dim": 8)",
       "value_heads must be a multiple of key_heads"},
      {kGla + R"(, "q_scale": "NaN")", "q_scale must be"},
      {kGla + R"(, "gate": "log")", "gate does not apply to the family gla"},
      {kGla + R"(, "width": 8)", "width does not apply"},
      {kGla + R"(, "dt_limit": [0, 1])", "dt_limit does not apply"},
      {kGla + R"(, "parameters": "p.safetensors")", "parameters does not apply"},
      {absl::StrCat(R"("family": "diagonal", )", kHeads), "key_heads does not apply"},
      {kKda, "gate is missing"},
      {kKda + R"(, "gate": "softplus")", "parameters is missing"},
      {kKda + R"(, "gate": "bounded")", "lower_bound is missing"},
      {kKda + R"(, "gate": "heavy_tail")", "must be one of log, softplus, bounded"},
      {kKda + R"(, "gate": "log", "beta": "raw")", "must be one of logit, given"},
      {kKda + R"(, "gate": "log", "beta": "given", "beta_scale": 2)", "beta_scale does not apply"},
      {kKda + R"(, "gate": "log", "angles": 2)", "angles does not apply"},
      {kKda + R"(, "gate": "bounded", "lower_bound": 5)", "lower_bound must be"},
      {kKda + R"(, "gate": "log", "lower_bound": -5)", "lower_bound does not apply"},
      {kKda + R"(, "gate": "log", "beta_scale": 3)", "beta_scale must be"},
      {mamba3 + R"(, "angles": 99)", "angles must be from 1 to"},
      {mamba3 + R"(, "angles": 1, "mimo_rank": 5)", "mimo_rank must be from 1 to 4"},
      {mamba3 + R"(, "angles": 1, "beta_scale": 2)", "beta_scale does not apply"},
      {kSsd + R"(, "dt_limit": [1])", "dt_limit must be a pair"},
      {kSsd + R"(, "dt_limit": [2, 1])", "dt_limit must be a pair"},
  };
  for (const auto& [op, error] : cases) EXPECT_THAT(ErrorOf(Load(op)), HasSubstr(error)) << op;
}

TEST_F(ConfigTest, NamesWhatIsWrongWithTheParameters) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const std::pair<std::map<std::string, std::vector<float>>, std::string> cases[] = {
      {{{"A_log", {0, 0}}, {"dt.bias", {0, 0}}, {"D", {0, 0}}}, "dt_bias"},
      {{{"A_log", {0, 0}}, {"dt_bias", {0, 0}}, {"D", {0, 0}}, {"E", {0}}},
       "'E' is not a parameter"},
      {{{"A_log", {0, 0}}, {"dt_bias", {0, 0}}, {"D", {0}}}, "'D' has shape [1], not [2]"},
      {{{"A_log", {0, 0}}, {"dt_bias", {0, kNan}}, {"D", {0, 0}}}, "'dt_bias' is not finite"},
      {{{"A_log", {0, 89}}, {"dt_bias", {0, 0}}, {"D", {0, 0}}}, "'A_log' has 89 at index 1"},
  };
  for (const auto& [parameters, error] : cases) {
    WriteParameters(parameters);
    EXPECT_THAT(ErrorOf(Load(kSsd)), HasSubstr(error));
  }
}

TEST_F(ConfigTest, NamesALimitThatIsOutOfRange) {
  const std::pair<std::string, std::string> cases[] = {
      {"lanes", "0"},
      {"state_pool_bytes", "9223372036854775807"},
      {"max_message_bytes", "2147483648"},
      {"reply_cache_bytes", "-1"},
      {"prefill_slice_tokens", "100"},
      {"idle_timeout_seconds", "-1"},
      {"save_interval_seconds", "-1"},
      {"max_batch_tokens", "71"},
      {"max_unsent_tokens", "0"},
      {"disk_lanes", "0"},
  };
  for (const auto& [key, value] : cases) {
    EXPECT_THAT(ErrorOf(Load(kGla, absl::StrCat("\"", key, "\": ", value))),
                HasSubstr("limits." + key + " must be"));
  }
}

TEST_F(ConfigTest, NamesALimitThatLeavesAModelUnableToWork) {
  for (const std::string key : {"state_pool_bytes", "max_batch_bytes", "transfer_bytes"}) {
    EXPECT_THAT(ErrorOf(Plan("\"" + key + "\": 1000")),
                HasSubstr("limits." + key + " is 1000, but model 'm' needs"));
  }
}

TEST_F(ConfigTest, SessionsAndSpareSlotsShareThePool) {
  const int64_t slot_bytes = SlotBytes(OperatorOf(Load(kGla)).spec);
  const std::string pool = absl::StrCat(R"("state_pool_bytes": )", 10 * slot_bytes);
  EXPECT_THAT(Plan(pool).value().sessions, ElementsAre(9));
  EXPECT_THAT(Plan(pool + R"(, "prefill_slots": 4)").value().sessions, ElementsAre(6));
  EXPECT_THAT(Plan(pool + R"(, "host_tier_bytes": 1000000)").value().sessions, ElementsAre(7));
  platform_.state_dir = true;
  EXPECT_THAT(Plan(pool).value().sessions, ElementsAre(7));
}

TEST_F(ConfigTest, SlicesAndAppendsAreWholeChunksThatFit) {
  // A token takes 160 bytes on the wire; in memory, 256 for its record and 32 for its output.
  EXPECT_EQ(Plan(R"("max_batch_bytes": 57600)").value().plans[0].slice_tokens, 192);
  EXPECT_THAT(Plan(R"("max_message_bytes": 24000)").value().append_tokens, ElementsAre(128));
  EXPECT_THAT(Plan(R"("staging_bytes": 24000)").value().append_tokens, ElementsAre(64));
}

TEST_F(ConfigTest, ReadsTheOptionsOfANetwork) {
  const Model plain = LoadNetwork("language_model", "").value().models[0];
  EXPECT_EQ(plain.kind, ModelKind::kLanguageModel);
  EXPECT_EQ(plain.dtype, DType::kFp32);
  EXPECT_TRUE(HasDrafts(plain.program));
  EXPECT_TRUE(NetworkOf(plain.program)->same_bits);

  const Model layer =
      LoadNetwork("layer", R"(, "index": 1, "dtype": "bf16", "drafts": false, "same_bits": false)")
          .value()
          .models[0];
  EXPECT_EQ(layer.kind, ModelKind::kLayer);
  EXPECT_EQ(layer.dtype, DType::kBf16);
  EXPECT_FALSE(HasDrafts(layer.program));
  EXPECT_FALSE(NetworkOf(layer.program)->same_bits);
  EXPECT_NE(layer.fingerprint, LoadNetwork("layer", R"(, "index": 0)")->models[0].fingerprint);
}

TEST_F(ConfigTest, EveryKeyIsCheckedBeforeAnyWeightsAreRead) {
  int networks_read = 0;
  platform_.reserve = [&](const Network&) {
    ++networks_read;
    return absl::OkStatus();
  };
  EXPECT_THAT(ErrorOf(LoadNetwork("language_model", "", R"("lanes": 0)")),
              HasSubstr("limits.lanes"));
  EXPECT_THAT(ErrorOf(LoadText(R"({"models": [{"name": "a", "language_model": {"checkpoint": "c"}},
                                              {"name": "b", "layer": {"checkpoint": "c"}}]})")),
              HasSubstr("models[1] ('b'): layer.index is missing"));
  EXPECT_EQ(networks_read, 0);
  EXPECT_TRUE(LoadNetwork("language_model", "").ok());
  EXPECT_EQ(networks_read, 1);
}

TEST_F(ConfigTest, AGpuRaisesOnlyTheLimitsThatTheFileLeavesOut) {
  platform_.gpu = true;
  const Limits limits = Load(kGla, R"("host_tier_bytes": 0)").value().limits;
  EXPECT_EQ(limits.host_tier_bytes, 0);
  EXPECT_GT(limits.max_batch_tokens, Limits().max_batch_tokens);
}

TEST_F(ConfigTest, NamesWhatIsWrongWithANetwork) {
  EXPECT_THAT(ErrorOf(LoadNetwork("layer", "")), HasSubstr("layer.index is missing"));
  EXPECT_THAT(ErrorOf(LoadNetwork("layer", R"(, "index": -1)")), HasSubstr("index must be"));
  EXPECT_THAT(ErrorOf(LoadNetwork("language_model", R"(, "index": 0)")),
              HasSubstr("language_model.index does not apply"));
  EXPECT_THAT(ErrorOf(LoadNetwork("language_model", R"(, "dtype": "fp8")")),
              HasSubstr("dtype is 'fp8'"));
  EXPECT_THAT(ErrorOf(LoadNetwork("language_model", R"(, "max_context_tokens": 0)")),
              HasSubstr("max_context_tokens must be"));
  EXPECT_THAT(ErrorOf(LoadNetwork("layer", R"(, "index": 0, "max_context_tokens": 64)")),
              HasSubstr("max_context_tokens does not apply"));
  EXPECT_THAT(ErrorOf(LoadText(R"({"models": [{"name": "m", "layer": {"index": 0}}]})")),
              HasSubstr("layer.checkpoint is missing"));
}

TEST_F(ConfigTest, SlicesSuitTheDeviceAndLeaveANetworkRoomToDecode) {
  const auto network_slice = [&](std::string_view limits) {
    Config config = LoadNetwork("language_model", "", limits).value();
    config.limits.state_pool_bytes = kGiB;
    return PlanCapacity(config).value().plans[0].slice_tokens;
  };
  EXPECT_EQ(Plan("").value().plans[0].slice_tokens, 1024);
  platform_.gpu = true;
  EXPECT_EQ(Plan("").value().plans[0].slice_tokens, 4096);
  EXPECT_EQ(Plan(R"("prefill_slice_tokens": 128)").value().plans[0].slice_tokens, 128);
  EXPECT_EQ(network_slice(""), 1024);
  EXPECT_EQ(network_slice(R"("max_batch_tokens": 256)"), 192);
}

TEST_F(ConfigTest, TheDefaultsMakeRoomForALargeState) {
  platform_.state_dir = true;
  Config config = Load(R"("family": "gla", "dtype": "bf16", "key_heads": 1, "value_heads": 256,
                          "key_dim": 512, "value_dim": 512)")
                      .value();
  ASSERT_EQ(StateBytes(config.models[0].program), 256 * kMiB);
  config.limits.state_pool_bytes = DefaultCpuPoolBytes(config);
  EXPECT_THAT(PlanCapacity(config).value().sessions, ElementsAre(2));
}

TEST(ExampleModelsTest, HaveEveryParameterAtItsSize) {
  int count = 0;
  for (const Model& model : ExampleModels()) {
    const auto& op = std::get<Operator>(model.program);
    for (const ParameterTensor& tensor : ParameterTensors(op.spec)) {
      EXPECT_EQ(std::ssize(op.parameters.*tensor.values), NumElements(tensor.shape));
      ++count;
    }
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace rondo::test
