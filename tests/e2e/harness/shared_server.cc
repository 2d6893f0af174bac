#include "tests/e2e/harness/shared_server.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/support/random_operator.h"

namespace rondo::test {
namespace {

class SharedServers : public testing::Environment {
 public:
  TestServer& Get(Device device) {
    if (!servers_.contains(device)) {
      // Short slices, so that a prefill of a few hundred tokens takes several batches.
      Config config{
          .models = FamilyModels(),
          .limits = {{"prefill_slice_tokens", 128}, {"max_generate_tokens", kMostGenerateTokens}}};
      config.models.merge(UnitSsdModels());
      config.models.merge(HeadSizeModels());
      config.checkpoints = {{"mamba2", SmallCheckpoint()},
                            {"gated_deltanet", SmallCheckpoint("gated_deltanet")},
                            {"mamba2-layer", {.folder = SmallCheckpoint().folder, .index = 1}}};
      for (const auto& folder : VectorFolders()) config.includes.push_back(folder / "config.json");
      servers_.try_emplace(device, config, device);
    }
    return servers_.at(device);
  }

  void TearDown() override { servers_.clear(); }

 private:
  std::map<Device, TestServer> servers_;
};

auto* const shared_servers =
    static_cast<SharedServers*>(testing::AddGlobalTestEnvironment(new SharedServers));

}  // namespace

TestServer& SharedServer(Device device) { return shared_servers->Get(device); }

std::vector<std::filesystem::path> VectorFolders() {
  std::vector<std::filesystem::path> folders(
      std::filesystem::directory_iterator(DataFolder() / "vectors"), {});
  EXPECT_FALSE(folders.empty());
  std::ranges::sort(folders);
  return folders;
}

std::map<std::string, Operator> FamilyModels() {
  std::map<std::string, Operator> models;
  const auto add = [&](std::string_view name, const OperatorSpec& spec) {
    models[absl::StrCat(name, "-", NameOf(spec.dtype))] = RandomOperator(spec, models.size());
  };
  for (const Family family : {Family::kKda, Family::kGdn, Family::kGla, Family::kSimpleGla,
                              Family::kSsd, Family::kDiagonal, Family::kMamba1, Family::kRwkv7}) {
    OperatorSpec spec = MakeSpec(family, DType::kFp32, 1, 2, 32, 16);
    spec.gate = Gate::kLog;
    add(NameOf(family), spec);
  }
  add("ssd", MakeSpec(Family::kSsd, DType::kBf16, 1, 2, 128, 64));
  OperatorSpec mamba3 = MakeSpec(Family::kMamba3, DType::kFp32, 1, 2, 32, 16);
  mamba3.mimo_rank = 2;
  add("mamba3", mamba3);
  add("simple_gla", MakeSpec(Family::kSimpleGla, DType::kBf16, 1, 1, 64, 32));

  OperatorSpec kda = MakeSpec(Family::kKda, DType::kBf16, 1, 1, 128, 128);
  add("kda-softplus", kda);
  kda.gate = Gate::kLog;
  add("kda", kda);

  OperatorSpec gdn = MakeSpec(Family::kGdn, DType::kFp16, 1, 3, 64, 32);
  gdn.gate = Gate::kBounded;
  gdn.lower_bound = -5;
  gdn.q_scale = 0.5;
  gdn.beta_scale = 2;
  add("gdn-bounded", gdn);

  OperatorSpec gla = MakeSpec(Family::kGla, DType::kFp32, 1, 2, 32, 16);
  gla.drafts = false;
  add("gla-no-drafts", gla);
  return models;
}

std::map<std::string, Operator> UnitSsdModels() {
  std::map<std::string, Operator> models;
  for (const DType dtype : {DType::kFp32, DType::kBf16}) {
    models[absl::StrCat("ssd-unit-", NameOf(dtype))] = {
        MakeSpec(Family::kSsd, dtype, 1, 1, 128, 64), {.a_log = {0}, .dt_bias = {0}, .d = {0}}};
  }
  return models;
}

std::map<std::string, Operator> HeadSizeModels() {
  std::map<std::string, Operator> models;
  for (const Family family : {Family::kKda, Family::kSsd}) {
    for (const auto& [key_dim, value_dim] :
         {std::pair(16, 16), {16, 256}, {256, 16}, {64, 128}, {96, 80}, {256, 256}}) {
      models[absl::StrCat(NameOf(family), "-", key_dim, "x", value_dim)] =
          RandomOperator(MakeSpec(family, DType::kBf16, 1, 1, key_dim, value_dim), models.size());
    }
  }
  return models;
}

CheckpointModel SmallCheckpoint(const std::string& model_type) {
  static const TemporaryFolder parent;
  const std::filesystem::path folder = parent / model_type;
  if (!exists(folder)) {
    EXPECT_EQ(RandomCheckpoint({.model_type = model_type, .stop_id = kStopId}).Write(folder),
              absl::OkStatus());
  }
  return {.folder = folder};
}

Config SmallConfig(std::map<std::string, double> limits) {
  return {.models = {{"m", FamilyModels().at("kda-fp32")}}, .limits = std::move(limits)};
}

}  // namespace rondo::test
