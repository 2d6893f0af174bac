// A network as data: the stages that a token passes through in one layer of a checkpoint, or in a
// whole language model. server/model writes the list, and every back end runs it as it stands.
//
// Each token of a batch has one row of activations in the network's dtype, and stages name the
// columns that they read and write. A language model's tokens also have an fp32 residual. Stages
// compute in fp32, and round once as they write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "kernels/attention.h"
#include "kernels/columns.h"
#include "kernels/dtype.h"
#include "kernels/matrix.h"
#include "kernels/operator.h"
#include "kernels/operator_view.h"
#include "kernels/routing.h"
#include "kernels/transform.h"

namespace rondo {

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

// An operator, with the network's dtype and `drafts`. All of a network's have the same spec, except
// for the width of a `diagonal`. Its inputs are given by their first columns.
struct Recur {
  std::string name;  // Of its state.
  Operator op;
  int query = 0;
  int key = 0;
  int value = 0;
  int gate = 0;
  int beta = 0;
  int rate = 0;
  int angle = 0;
  Columns out;
  // `out` holds fp32 values, each in the room of two columns. A state grows without bound, so
  // before its norm the output may be beyond the range of fp16.
  bool fp32_out = false;
};

// A token's row, of `stride` elements, serves as both its record and its output.
RecordLayout RecordLayoutOf(const Recur& stage, int64_t stride);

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
  Columns out;  // Does not overlap the inputs.
};

// Where a Modulate takes the RMS norm of each group of columns.
enum class GateNorm {
  kNone,        // out = in * f(gate), which with silu is SwiGLU. With relu and gate = in, relu².
  kAfterGate,   // out = weight * norm(in * f(gate)).
  kBeforeGate,  // out = weight * norm(in) * f(gate).
};

// `out` is either `in` or does not overlap it.
struct Modulate {
  Columns in;
  std::optional<Columns> gate;  // Without it, f(gate) is 1.
  Columns out;
  Activation activation = Activation::kSilu;
  GateNorm norm = GateNorm::kNone;
  int group = 0;              // Divides the columns. It and the next two are for a norm.
  std::vector<float> weight;  // [columns].
  float epsilon = 0;
  bool fp32_in = false;  // `in` is the output of a Recur with `fp32_out`, and apart from `out`.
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

// Head h of out = weights[h] · head h of in. The weights have one shape, the heads lie end to end,
// and `in` and `out` do not overlap.
struct ProjectHeads {
  Columns in;
  Columns out;
  std::vector<Matrix> weights;
  std::shared_ptr<const void> storage;  // Of weights that were derived from the checkpoint's.
};

// down · (silu(gate) * up), or with no gate, down · relu(up)². What `down` multiplies is first
// rounded to the network's dtype.
struct Expert {
  bool gated() const { return up.rows() != down.columns; }

  Matrix up;  // The gate's rows come first, if there is one.
  Matrix down;
};

// out = the weighted sum of expert(in) over the experts that `routing` chooses from the logits
// router · router_in. `out` is as wide as `in`, and overlaps neither input.
struct Experts {
  Columns router_in;
  Columns in;
  Columns out;
  Routing routing;
  Matrix router;                // [routing.logits(), router_in.count].
  std::vector<float> bias;      // [routing.experts], or empty. It goes with Scoring::kSigmoid.
  std::vector<Expert> experts;  // [routing.all_experts()], of one shape.
};

using Stage = std::variant<Project, Normalize, Convolve, Recur, Attend, Modulate, LogSigmoid, Scale,
                           ProjectHeads, Experts, Transform>;

// All the matrices that a stage multiplies by.
std::vector<const Matrix*> MatricesOf(const Stage& stage);

// What makes a network a language model. Both are [tokens of the vocabulary, hidden size], and they
// compare equal if they are tied.
struct Vocabulary {
  Matrix embedding;
  Matrix head;
  float embedding_scale = 1;  // Both multiply in fp32.
  float logit_scale = 1;
};

struct MtpHead;  // See kernels/mtp.h.

// A layer finds a token's input in the columns `input`. A language model starts the token's
// residual from its embedding instead, and a session also keeps the `output` of its last token,
// from which the head predicts the next one.
struct Network {
  DType dtype = DType::kBf16;
  bool drafts = true;
  // Keeps every result independent of the batch, at some cost in the speed of matrix products.
  bool same_bits = true;

  // With attention, no session gets longer than this.
  int64_t max_context_tokens = 0;

  int width = 0;  // Of a row. Columns that no stage has written may hold anything.
  Columns input;
  Columns output;
  std::vector<Stage> stages;
  std::optional<Vocabulary> vocabulary;
  std::shared_ptr<const MtpHead> mtp;  // Guesses a language model's next tokens, if it is there.

  std::shared_ptr<const void> files;  // Keeps the blocks of every Matrix valid.
  // Takes what has been read of the files out of the resident set. The blocks stay valid.
  std::function<void()> release_files = [] {};
};

// The matrices of its stages and its vocabulary, without an embedding that is tied to the head.
std::vector<const Matrix*> MatricesOf(const Network& network);

// The size of those matrices.
int64_t WeightBytes(const Network& network);

}  // namespace rondo
