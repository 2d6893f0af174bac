// Writes a random checkpoint, perhaps with an edit, and loads it.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "server/model/load.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/model/random_checkpoint.h"

namespace rondo::test {

using Edit = std::function<void(RandomCheckpoint&)>;

inline constexpr char kOutProjection[] = "backbone.layers.1.mixer.out_proj.weight";
inline constexpr char kEmbedding[] = "backbone.embeddings.weight";
inline constexpr char kHead[] = "lm_head.weight";

inline Edit Set(const std::string& key, const std::string& json) {
  return [=](RandomCheckpoint& checkpoint) { checkpoint.config[key] = json; };
}

inline Edit Drop(const std::string& name) {
  return [=](RandomCheckpoint& checkpoint) {
    ASSERT_EQ(checkpoint.config.erase(name) + checkpoint.tensors.erase(name), 1);
  };
}

inline Edit AddTensor(const std::string& name) {
  return [=](RandomCheckpoint& checkpoint) {
    RandomCheckpoint::Tensor& tensor = checkpoint.tensors[name] = {};
    tensor.shape.push_back(1);
    tensor.data.resize(sizeof(float));
  };
}

inline Edit Store(const std::string& name, int64_t index, float value) {
  return [=](RandomCheckpoint& checkpoint) {
    StoreElement(DType::kFp32, value, checkpoint.tensors.at(name).data.data(), index);
  };
}

class LoadTest : public testing::Test {
 protected:
  void Write(const CheckpointSpec& spec, const Edit& edit = nullptr, int shards = 1) {
    RandomCheckpoint checkpoint(spec);
    if (edit) edit(checkpoint);
    std::filesystem::remove_all(folder_);
    ASSERT_EQ(checkpoint.Write(folder_, shards), absl::OkStatus());
  }

  Model Load() const { return LoadLanguageModel("model", options_).value(); }
  Model Layer(int index) const { return LoadLayer("layer", index, options_).value(); }

  std::string Error() const {
    return std::string(LoadLanguageModel("model", options_).status().message());
  }

  const TemporaryFolder temporary_;
  const std::filesystem::path folder_ = temporary_ / "checkpoint";
  LoadOptions options_ = {.checkpoint = folder_};
};

}  // namespace rondo::test
