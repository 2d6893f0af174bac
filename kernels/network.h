// A network as data: the stages that a token passes through in one layer of a checkpoint, or in a
// whole language model. server/model writes the list, and every back end runs it as it stands.
//
// Each token of a batch has one row of activations in the network's dtype, and stages name the
// columns that they read and write. A language model's tokens also have an fp32 residual. Stages
// compute in fp32, and round once as they write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "kernels/attention.h"
#include "kernels/dtype.h"
#include "kernels/operator.h"

namespace rondo {

// Every Columns starts at a multiple of this, and the width of a row is one too, which makes any
// vector load and any tensor-core product legal.
inline constexpr int kColumnAlignment = 8;

struct Columns {
  int first = 0;
  int count = 0;
};

// A [rows, columns] matrix, stacked from blocks of whole rows that still lie in a checkpoint's
// files. A back end converts them to the network's dtype as it loads them.
struct Matrix {
  struct Block {
    int64_t rows = 0;
    DType dtype = DType::kFp32;
    const std::byte* data = nullptr;  // Row-major, and perhaps unaligned. Null for rows of zeros.

    bool operator==(const Block&) const = default;
  };

  int64_t rows() const;
  bool operator==(const Matrix&) const = default;

  int64_t columns = 0;
  std::vector<Block> blocks;
};

// out = weight · in + bias.
struct Project {
  Columns in;
  Columns out;
  Matrix weight;
  std::vector<float> bias;  // Or empty.
};

// residual += addend_scale * addend, if there is one. Then out = weight * residual /
// sqrt(mean(residual²) + epsilon), or just the residual if `weight` is empty.
struct Normalize {
  std::optional<Columns> addend;
  Columns out;
  std::vector<float> weight;
  float epsilon = 0;
  float addend_scale = 1;
};

enum class Activation { kSilu, kSigmoid, kRelu, kIdentity };

inline constexpr int kMaxTaps = 8;

// out = f(bias + a causal convolution of each column over time). A session keeps the inputs of
// its last taps - 1 tokens. `in` and `out` do not overlap.
struct Convolve {
  std::string name;  // Of its state.
  Columns in;
  Columns out;
  int taps = 0;               // From 2 to kMaxTaps.
  std::vector<float> weight;  // [taps, columns]. The last tap meets the newest token.
  std::vector<float> bias;    // [columns].
  Activation activation = Activation::kSilu;  // Or kIdentity.
};

// An operator of any family but `diagonal`, with the network's dtype and `drafts`. All those of a
// network have one spec. Its inputs are given by their first columns.
struct Recur {
  std::string name;  // Of its state.
  Operator op;
  int query = 0;
  int key = 0;
  int value = 0;
  int gate = 0;
  int beta = 0;
  Columns out;
};

// Attention over the session's pages, to which it first adds its tokens' keys and values. Its
// inputs are given by their first columns, and each has its heads end to end. It may overwrite
// them.
struct Attend {
  std::string name;  // Of its keys and values.
  Attention attention;
  int query = 0;
  int key = 0;
  int value = 0;
  std::optional<int> gate;
  Columns out;  // Apart from the inputs.
};

// Where a Modulate takes the RMS norm of each group of columns.
enum class GateNorm {
  kNone,        // out = in * f(gate), which with silu is SwiGLU. With relu and gate = in, relu².
  kAfterGate,   // out = weight * norm(in * f(gate)).
  kBeforeGate,  // out = weight * norm(in) * f(gate).
};

// `out` is either `in` or apart from it.
struct Modulate {
  Columns in;
  std::optional<Columns> gate;  // Without it, f(gate) is 1.
  Columns out;
  Activation activation = Activation::kSilu;
  GateNorm norm = GateNorm::kNone;
  int group = 0;              // Divides the columns. This and what follows go with a norm.
  std::vector<float> weight;  // [columns].
  float epsilon = 0;
};

// x = max(scale * log(sigmoid(x)), least), in place.
struct LogSigmoid {
  Columns columns;
  float scale = 1;
  float least = std::numeric_limits<float>::lowest();
};

// x *= factors, in place.
struct Scale {
  Columns columns;
  std::vector<float> factors;  // [columns].
};

using Stage =
    std::variant<Project, Normalize, Convolve, Recur, Attend, Modulate, LogSigmoid, Scale>;

// What makes a network a language model. Both are [tokens of the vocabulary, hidden size], and they
// compare equal if they are tied.
struct Vocabulary {
  Matrix embedding;
  Matrix head;
  float embedding_scale = 1;  // Both multiply in fp32.
  float logit_scale = 1;
};

// A layer finds a token's input in the columns `input`. A language model starts the token's
// residual from its embedding instead, and a session also keeps the `output` of its last token,
// from which the head predicts the next one.
struct Network {
  DType dtype = DType::kBf16;
  bool drafts = true;
  // Keeps every result independent of the batch, at some cost in the speed of matrix products.
  bool same_bits = false;

  // With attention, no session gets longer than this.
  int64_t max_context_tokens = 0;

  int width = 0;  // Of a row. Columns that no stage has written may hold anything.
  Columns input;
  Columns output;
  std::vector<Stage> stages;
  std::optional<Vocabulary> vocabulary;

  std::shared_ptr<const void> files;  // Keeps the blocks of every Matrix valid.
};

// Writes `count` dense rows of a matrix, from `first` on, in `dtype`.
void ReadRows(const Matrix& matrix, int64_t first, int64_t count, DType dtype,
              std::span<std::byte> out);

// The bytes of a network's matrices in its dtype, with tied ones counted once.
int64_t WeightBytes(const Network& network);

}  // namespace rondo
