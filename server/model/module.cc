#include "server/model/module.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace rondo {

Module Module::operator/(std::string_view child) const {
  return {checkpoint, config, absl::StrCat(prefix, child, "."), hidden_size};
}

Module Module::Layer(int index) const { return *this / absl::StrCat("layers.", index); }

bool Module::Has(const std::string& name) const { return checkpoint.Has(prefix + name); }

void Module::Ignore(const std::string& name) const { checkpoint.Ignore(prefix + name); }

int Module::RowsOf(const std::string& name) const {
  const Shape shape = checkpoint.ShapeOf(prefix + name);
  return shape.empty() ? 1 : static_cast<int>(std::clamp<int64_t>(shape.front(), 1, kMaxWidth));
}

std::vector<float> Module::Values(const std::string& name, int count) const {
  return ValuesOfShape(name, {count});
}

std::vector<float> Module::ValuesOfShape(const std::string& name, const Shape& shape) const {
  return checkpoint.ReadValues(prefix + name, shape);
}

std::vector<float> Module::LogRates(const std::string& name, const Shape& shape) const {
  std::vector<float> values = ValuesOfShape(name, shape);
  for (const float value : values) {
    if (std::isinf(std::exp(value))) {
      checkpoint.Refuse(prefix + name,
                        absl::StrCat("has ", value, ", whose exponential overflows"));
    }
  }
  return values;
}

Norm Module::ReadNorm(const std::string& name, float epsilon) const {
  return {Values(name + ".weight", hidden_size), epsilon};
}

Linear Module::Weights(const std::string& name, int rows, int columns, bool has_bias) const {
  return checkpoint.ReadLinear(prefix + name, {rows, columns}, has_bias);
}

Linear Module::Projection(const std::string& name, int rows, bool has_bias) const {
  return Weights(name, rows, hidden_size, has_bias);
}

Linear Module::Filters(const std::string& name, int channels, int taps, bool has_bias) const {
  return checkpoint.ReadLinear(prefix + name, {channels, 1, taps}, has_bias);
}

Operator Module::ReadOperator(OperatorSpec spec, const std::string& within) const {
  spec.q_scale = DefaultQueryScale(spec.family, spec.key_dim);
  Operator op = {.spec = spec};
  for (const ParameterTensor& tensor : ParameterTensors(spec)) {
    const std::string name = absl::StrCat(within, tensor.name);
    const int count = static_cast<int>(NumElements(tensor.shape));
    op.parameters.*tensor.values =
        tensor.values == &OperatorParameters::a_log ? LogRates(name, {count}) : Values(name, count);
  }
  return op;
}

Vocabulary Module::ReadVocabulary(const std::string& usual_name, bool tied) const {
  constexpr int kMaxVocabulary = 1 << 22;
  std::string embedding = prefix + usual_name;
  for (const std::string name : {"embeddings", "embedding", "embed_tokens"}) {
    if (Has(name + ".weight")) embedding = prefix + name;
  }
  // A tied matrix may be saved under either name, or both.
  std::string head = "lm_head";
  if (tied) {
    if (!checkpoint.Has(head + ".weight") ||
        checkpoint.AreEqual(head + ".weight", embedding + ".weight")) {
      checkpoint.Ignore(head + ".weight");
      head = embedding;
    } else if (!checkpoint.Has(embedding + ".weight")) {
      embedding = head;
    }
  }
  const Shape shape = {config.Size("vocab_size", kMaxVocabulary), hidden_size};
  return {.embedding = checkpoint.ReadLinear(embedding, shape).weight,
          .head = checkpoint.ReadLinear(head, shape).weight};
}

void RefuseIf(bool present, const Settings& config, std::string_view key) {
  if (present) config.Refuse(key, "asks for a variant that is not supported");
}

void RequireSilu(const Settings& config, std::string_view key) {
  const std::string activation = config.Text(key, "silu");
  if (activation != "silu" && activation != "swish") {
    config.Refuse(key, absl::StrCat("is '", activation, "', and only silu is supported"));
  }
}

bool IsTied(const Module& model, bool fallback) {
  constexpr std::string_view kKey = "tie_word_embeddings";
  return model.checkpoint.config().Flag(kKey, model.config.Flag(kKey, fallback));
}

float Positive(const Settings& config, std::string_view key, std::optional<float> fallback) {
  if (!fallback && !config.Has(key)) config.Refuse(key, "is missing");
  const float number = config.Number(key, fallback.value_or(1));
  if (std::isnormal(number) && number > 0) return number;
  config.Refuse(key, "must be positive");
  return 1;
}

int Taps(const Settings& config, std::string_view key, int fallback) {
  const int taps = config.Size(key, kMaxTaps, fallback);
  if (taps < 2) config.Refuse(key, "must be at least 2");
  return taps;
}

int SharedHeads(const Settings& config, std::string_view key, int heads,
                std::optional<int> fallback) {
  const int shared = config.Size(key, kMaxHeads, fallback);
  if (heads % shared != 0) config.Refuse(key, absl::StrCat("must divide the ", heads, " heads"));
  return shared;
}

int ExpandedDim(const Settings& config, std::string_view key, float fallback, double base) {
  const double dim = std::round(base * config.Number(key, fallback));
  if (dim >= 1 && dim <= kMaxHeadDim) return static_cast<int>(dim);
  config.Refuse(key, absl::StrCat("gives heads of size ", dim, ", outside 1 to ", kMaxHeadDim));
  return 1;
}

}  // namespace rondo
