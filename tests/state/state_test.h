// A server with a small pool, a state folder, an operator and a language model.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "gmock/gmock.h"
#include "kernels/segment.h"
#include "server/backend/state_layout.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/e2e/harness/test_server.h"
#include "tests/state/script.h"
#include "tests/support/specs.h"

namespace rondo::test {

class StateTest : public DeviceTest {
 protected:
  using Limits = std::map<std::string, double>;

  static constexpr char kOperator[] = "kda";
  static constexpr char kLanguageModel[] = "mamba2";
  static constexpr char kHybrid[] = "qwen3_5_text";  // Only in the configs that add it.
  static constexpr const char* kModels[] = {kOperator, kLanguageModel};

  static Operator MakeOperator(uint32_t seed = 1) {
    return RandomOperator(TunedSpec(Family::kKda, DType::kBf16, 1, 1), seed);
  }

  // The budget of a lower tier that holds this many of the operator's sessions.
  static double RoomFor(int sessions) {
    return sessions * StateBytes(MakeOperator(), kMaxDecodeTokens);
  }

  static Config MakeConfig(Limits limits = {}) {
    limits.insert({{"state_pool_bytes", 12 * SlotBytes(MakeOperator())}, {"prefill_slots", 1}});
    return {.models = {{kOperator, MakeOperator()}},
            .checkpoints = {{kLanguageModel, SmallCheckpoint()}},
            .limits = limits};
  }

  void Start(const Config& config) {
    server_.emplace(config, GetParam(), Flags{{"--state-dir", state_dir_}});
  }

  const client::Client& client() const { return server_->client(); }

  // Each script has different tokens.
  const Script* NewScript(const std::string& model, int steps = 6) {
    const bool has_pages = server_->Model(model).max_context_tokens > 0;
    return &scripts_.emplace_back(*server_, model, scripts_.size(),
                                  has_pages ? MixedSteps(steps, 61) : MixedSteps(steps));
  }

  // A new session that has taken some steps of a script.
  Follower Open(const Script* script, int steps, std::string id = client::NewRequestId()) const {
    Follower follower{script, std::move(id)};
    EXPECT_THAT(follower.Advance(client(), steps), IsOk());
    return follower;
  }

  client::AppendResult Send(const client::SessionAppend& append) const {
    return client().Append({&append, 1}).front();
  }

  std::set<std::filesystem::path> SessionFiles() const {
    std::set<std::filesystem::path> files;
    for (const auto& entry : std::filesystem::directory_iterator(state_dir_)) {
      if (entry.path().extension() == ".safetensors") files.insert(entry.path());
    }
    return files;
  }

  const TemporaryFolder root_;
  const std::filesystem::path state_dir_ = root_ / "above/state";
  std::optional<TestServer> server_;

 private:
  std::deque<Script> scripts_;
};

}  // namespace rondo::test
