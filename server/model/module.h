// Reads the kinds of tensor and setting that architectures have in common. Errors go to the
// checkpoint's status, and what is read means nothing unless that is still good.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/operator.h"
#include "server/model/blocks.h"
#include "server/model/checkpoint.h"
#include "server/model/layer_types.h"
#include "server/model/linear.h"
#include "server/model/settings.h"

namespace rondo {

// Far beyond any real model, and low enough that the width of a row fits an int.
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxHeads = kMaxWidth / kMaxHeadDim;

// The tensors under one prefix: a whole model, a layer, or a part of one such as its mixer.
struct Module {
  Module operator/(std::string_view child) const;
  Module Layer(int index) const;

  bool Has(const std::string& name) const;
  // For a tensor that is known to be unused.
  void Ignore(const std::string& name) const;
  // For a size that the config does not plainly give. At most kMaxWidth.
  int RowsOf(const std::string& name) const;

  std::vector<float> Values(const std::string& name, int count) const;
  std::vector<float> ValuesOfShape(const std::string& name, const Shape& shape) const;
  // An A_log, whose exponentials must be finite.
  std::vector<float> LogRates(const std::string& name, const Shape& shape) const;
  // A norm that is as wide as the hidden state.
  Norm ReadNorm(const std::string& name, float epsilon) const;

  // These three read NAME.weight, and perhaps NAME.bias. A projection's input is the hidden state.
  Linear Weights(const std::string& name, int rows, int columns, bool has_bias = false) const;
  Linear Projection(const std::string& name, int rows, bool has_bias = false) const;
  Linear Filters(const std::string& name, int channels, int taps, bool has_bias = false) const;

  // Adds the usual query scale, and the parameters, whose names start with `within`.
  Operator ReadOperator(OperatorSpec spec, const std::string& within = "") const;

  // The embedding, under its usual name in this architecture or another's, and lm_head.
  Vocabulary ReadVocabulary(const std::string& usual_name, bool tied) const;

  Checkpoint& checkpoint;
  const Settings& config;
  std::string prefix;  // Of the tensors' names.
  int hidden_size;
};

void RefuseIf(bool present, const Settings& config, std::string_view key);
void RequireSilu(const Settings& config, std::string_view key);

// `tie_word_embeddings`. In a multimodal config the outer one decides.
bool IsTied(const Module& model, bool fallback = false);

// Without a fallback, the key must be present.
float Positive(const Settings& config, std::string_view key,
               std::optional<float> fallback = std::nullopt);
int Taps(const Settings& config, std::string_view key, int fallback = 4);

// Reads a count of heads that must divide `heads`, such as the key heads of grouped attention.
int SharedHeads(const Settings& config, std::string_view key, int heads,
                std::optional<int> fallback = std::nullopt);

// Reads a head size that the config gives only as a multiple of `base`, such as `expand_v`.
int ExpandedDim(const Settings& config, std::string_view key, float fallback, double base);

}  // namespace rondo
