// The small random networks on which back ends are tested.
#pragma once

#include <cstring>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "server/model/load.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/model/random_checkpoint.h"
#include "tests/support/program_rig.h"
#include "tests/support/tolerance.h"

namespace rondo::test {

using Step = ProgramRig::Run;  // Within a test, `Run` would name testing::Test::Run.
using enum Phase;
inline constexpr int kZeros = ProgramRig::kZeros;

// A checkpoint, and how to load it.
struct Case {
  CheckpointSpec spec;
  bool layer = false;  // Loads only layer 1, and not the whole language model.
  bool speculation = true;
};

// With the head sizes of published models, for which the GPU has quicker kernels.
inline CheckpointSpec Tuned(CheckpointSpec spec) {
  spec.key_dim = spec.value_dim = 128;
  return spec;
}

// Together these cover every stage, each dtype, the tuned kernels, sizes that are no multiple of a
// SIMD vector, and states with only a slot, only pages, or both.
inline std::vector<Case> Cases() {
  return {
      {{.model_type = "mamba2"}},
      {{.model_type = "mamba2",
        .hidden_size = 21,
        .key_heads = 3,
        .value_heads = 6,
        .key_dim = 5,
        .value_dim = 7,
        .taps = 6,
        .tied = true}},
      {{.model_type = "mamba2",
        .dtype = DType::kBf16,
        .hidden_size = 320,
        .key_heads = 1,
        .value_heads = 10,
        .key_dim = 128,
        .value_dim = 64}},
      {{.model_type = "gated_deltanet", .taps = 2}},
      {Tuned({.model_type = "gated_deltanet",
              .dtype = DType::kFp16,
              .key_heads = 1,
              .value_heads = 2})},
      {{.model_type = "gla", .taps = 0}},
      {Tuned({.model_type = "kimi_linear", .dtype = DType::kBf16, .value_heads = 2}), true},
      {{.model_type = "mamba2", .dtype = DType::kFp16}, true},
      {Tuned({.model_type = "qwen3_5_text",
              .dtype = DType::kBf16,
              .key_heads = 1,
              .value_heads = 2,
              .attention_heads = 2,
              .attention_key_heads = 1,
              .attention_dim = 256,
              .mtp = true})},
      {{.model_type = "granitemoehybrid"}},
      {{.model_type = "nemotron_h", .layers = 3}},
      {{.model_type = "falcon_h1"}},
      {{.model_type = "mamba", .dtype = DType::kBf16, .hidden_size = 128, .mlp_size = 256}},
      {{.model_type = "falcon_mamba", .dtype = DType::kFp16}, true},
      {{.model_type = "mamba3", .dtype = DType::kFp16, .mimo_rank = 2}},
      {{.model_type = "mamba3", .dtype = DType::kBf16}, true},
      {{.model_type = "rwkv7", .dtype = DType::kBf16, .hidden_size = 128, .attention_dim = 64}},
      {{.model_type = "rwkv7", .dtype = DType::kFp16, .attention_dim = 64}},
      // The next two have one layer. A second would sum the first's rounding errors into its rotary
      // angles, which rotate its state but not its outputs, so states could not be compared. Even
      // on the CPU, changing the first layer's out_proj by 2^-8 changes the rotated channels by 14%
      // after 400 tokens, and the outputs by 0.8%.
      {{.model_type = "mamba3",
        .dtype = DType::kFp16,
        .layers = 1,
        .key_dim = 128,
        .attention_dim = 64}},
      {{.model_type = "mamba3",
        .dtype = DType::kFp16,
        .layers = 1,
        .key_dim = 128,
        .mimo_rank = 3,
        .attention_dim = 64}},
      {{.model_type = "olmo_hybrid",
        .dtype = DType::kBf16,
        .key_heads = 2,
        .value_heads = 2,
        .key_dim = 96,
        .value_dim = 192}},
      {{.model_type = "echo", .attention_heads = 2, .window = 40}},
      {{.model_type = "echo", .dtype = DType::kBf16, .attention_heads = 2, .window = 40}},
      {{.model_type = "lfm2", .taps = 3}},
      {{.model_type = "olmo_hybrid"}},
      {{.model_type = "qwen3", .dtype = DType::kFp16, .attention_dim = 64, .window = 40}},
      {{.model_type = "kimi_linear", .experts = 6}},
      // Each token takes both experts, since in 16 bits two devices can break a near tie
      // differently.
      {{.model_type = "qwen3_5_moe_text", .dtype = DType::kBf16, .mlp_size = 32, .experts = 2}},
  };
}

// The network under test, loaded from a random checkpoint. It also makes inputs for the network,
// and compares its results.
class Subject {
 public:
  explicit Subject(const Case& c, bool same_bits = true) {
    const TemporaryFolder folder;
    EXPECT_EQ(RandomCheckpoint(c.spec).Write(folder.path()), absl::OkStatus());
    const LoadOptions options = {
        .checkpoint = folder.path(), .same_bits = same_bits, .speculation = c.speculation};
    program_ =
        (c.layer ? LoadLayer("m", 1, options) : LoadLanguageModel("m", options)).value().program;
  }

  const Program& program() const { return program_; }
  const Network& network() const { return *NetworkOf(program_); }

  // Random token ids for a language model, or random hidden states for a layer.
  Bytes Tokens(int count, uint32_t seed) const {
    std::mt19937 random(seed);
    Bytes bytes(count * InputBytesPerToken(program_));
    if (const auto& vocabulary = network().vocabulary) {
      for (int i = 0; i < count; ++i) {
        const auto id = static_cast<int32_t>(random() % vocabulary->embedding.rows());
        std::memcpy(&bytes[i * sizeof(id)], &id, sizeof(id));
      }
      return bytes;
    }
    std::normal_distribution<float> normal;
    for (int i = 0; i < count * network().input.count; ++i) {
      StoreElement(network().dtype, normal(random), bytes.data(), i);
    }
    return bytes;
  }

  Bytes Slice(const Bytes& tokens, int64_t first, int64_t count) const {
    const int64_t size = InputBytesPerToken(program_);
    return {tokens.begin() + first * size, tokens.begin() + (first + count) * size};
  }

  // Cycles through the readouts of a language model. A layer has only kOutput.
  Readout ReadoutOf(int turn) const {
    constexpr Readout kAll[] = {Readout::kOutput, Readout::kLogProbabilities, Readout::kLastLogits};
    return kAll[network().vocabulary ? turn % 3 : 0];
  }

  // For results that differ only in the order of their sums and in when they were rounded.
  testing::AssertionResult IsClose(std::span<const double> got,
                                   std::span<const double> expected) const {
    const auto mismatch =
        FindMismatch(got, expected, 1, network().dtype == DType::kFp32 ? 2e-5 : 3e-2);
    return mismatch ? testing::AssertionFailure() << *mismatch : testing::AssertionSuccess();
  }
  testing::AssertionResult IsClose(const Bytes& got, const Bytes& expected, Readout readout) const {
    const DType dtype = readout == Readout::kOutput ? network().dtype : DType::kFp32;
    return IsClose(Widen(dtype, got), Widen(dtype, expected));
  }

 private:
  Program program_;
};

template <typename Check>
void ForEachNetwork(bool same_bits, Check check) {
  for (const Case& c : Cases()) {
    SCOPED_TRACE(
        absl::StrCat(c.spec.model_type, " ", NameOf(c.spec.dtype), " ", c.spec.hidden_size));
    check(Subject(c, same_bits));
  }
}

// With `same_bits`. Fails if `select` accepts no network.
template <typename Select, typename Check>
void ForEachNetworkWhere(Select select, Check check) {
  int selected = 0;
  ForEachNetwork(true, [&](const Subject& subject) {
    if (!select(subject.network())) return;
    ++selected;
    check(subject);
  });
  EXPECT_GT(selected, 0) << "no network was checked";
}

template <typename Check>
void ForEachLanguageModel(Check check) {
  ForEachNetworkWhere([](const Network& network) { return network.vocabulary.has_value(); }, check);
}

template <typename Check>
void ForEachNetworkWithAttention(Check check) {
  ForEachNetworkWhere([](const Network& network) { return !AttentionLayersOf(network).empty(); },
                      check);
}

template <typename T>
std::vector<T> As(const Bytes& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

}  // namespace rondo::test
