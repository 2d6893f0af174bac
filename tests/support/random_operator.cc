#include "tests/support/random_operator.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "absl/strings/str_format.h"

namespace rondo::test {
namespace {

std::vector<float> Uniform(int64_t count, float low, float high, std::mt19937& random) {
  std::uniform_real_distribution<float> distribution(low, high);
  std::vector<float> values(count);
  for (float& value : values) value = distribution(random);
  return values;
}

int64_t BytesOf(const InputTensor& input, DType dtype) {
  return NumElements(input.shape) * SizeOf(dtype);
}

}  // namespace

OperatorSpec MakeSpec(Family family, DType dtype, int key_heads, int value_heads, int key_dim,
                      int value_dim) {
  if (family == Family::kDiagonal) {
    return {.family = family, .dtype = dtype, .width = value_heads * value_dim};
  }
  const bool rotates = IsTrapezoidal(family);
  const Gate learned = ErasesAndAdds(family) ? Gate::kSigmoid : Gate::kSoftplus;
  return {.family = family,
          .dtype = dtype,
          .key_heads = key_heads,
          .value_heads = value_heads,
          .key_dim = rotates ? std::max(key_dim, 2) : key_dim,
          .value_dim = value_dim,
          .q_scale = DefaultQueryScale(family, key_dim),
          .gate = HasBeta(family) ? learned : Gate::kLog,
          .angles = rotates ? std::max(key_dim / 4, 1) : 0};
}

std::string Describe(const OperatorSpec& spec) {
  const std::string kind = absl::StrFormat("%s %s", NameOf(spec.family), NameOf(spec.dtype));
  if (spec.family == Family::kDiagonal) return absl::StrFormat("%s width=%d", kind, spec.width);
  const std::string rank = spec.mimo_rank > 0 ? absl::StrFormat(" R=%d", spec.mimo_rank) : "";
  return absl::StrFormat("%s H=%d HV=%d K=%d V=%d%s", kind, spec.key_heads, spec.value_heads,
                         spec.key_dim, spec.value_dim, rank);
}

Operator RandomOperator(const OperatorSpec& spec, uint32_t seed) {
  std::mt19937 random(seed);
  Operator op{spec};
  for (const ParameterTensor& tensor : ParameterTensors(spec)) {
    const bool bias = tensor.values == &OperatorParameters::dt_bias;
    op.parameters.*tensor.values =
        Uniform(NumElements(tensor.shape), bias ? -5 : -1, bias ? -2 : 1, random);
  }
  return op;
}

std::vector<float> RandomState(const OperatorSpec& spec, uint32_t seed) {
  std::mt19937 random(seed);
  return Uniform(StateFloats(spec), -1, 1, random);
}

Tokens::Tokens(const OperatorSpec& spec, int64_t count, uint32_t seed)
    : dtype_(spec.dtype),
      inputs_(InputTensors(spec)),
      record_bytes_(InputBytesPerToken(spec)),
      records_(count * record_bytes_, std::byte{0xff}) {
  std::mt19937 random(seed);
  for (const InputTensor& input : inputs_) {
    const bool log_decay = input.max == 0;
    std::uniform_real_distribution<float> distribution(
        log_decay ? -0.1F : std::max(input.min, -2.0F), std::min(input.max, 2.0F));
    const int64_t size = NumElements(input.shape);
    for (int64_t token = 0; token < count; ++token) {
      std::byte* data = &records_[token * record_bytes_ + input.offset];
      for (int64_t i = 0; i < size; ++i) StoreElement(dtype_, distribution(random), data, i);
    }
  }
}

void Tokens::Set(Role role, int64_t token, int64_t index, float value) {
  StoreElement(dtype_, value, &records_[token * record_bytes_ + Find(role).offset], index);
}

void Tokens::Fill(Role role, int64_t token, float value) {
  const int64_t size = NumElements(Find(role).shape);
  for (int64_t i = 0; i < size; ++i) Set(role, token, i, value);
}

void Tokens::Fill(Role role, float value) {
  for (int64_t token = 0; token < count(); ++token) Fill(role, token, value);
}

std::vector<std::byte> Tokens::Dense(Role role) const {
  const InputTensor& input = Find(role);
  const int64_t bytes = BytesOf(input, dtype_);
  std::vector<std::byte> dense(count() * bytes);
  for (int64_t token = 0; token < count(); ++token) {
    std::memcpy(&dense[token * bytes], record(token) + input.offset, bytes);
  }
  return dense;
}

void Tokens::SetDense(Role role, const std::byte* dense) {
  const InputTensor& input = Find(role);
  const int64_t bytes = BytesOf(input, dtype_);
  for (int64_t token = 0; token < count(); ++token) {
    std::memcpy(&records_[token * record_bytes_ + input.offset], dense + token * bytes, bytes);
  }
}

Tokens Tokens::Slice(int64_t first, int64_t count) const {
  return {*this, {record(first), record(first + count)}};
}

Tokens::Tokens(const Tokens& like, std::vector<std::byte> records)
    : dtype_(like.dtype_),
      inputs_(like.inputs_),
      record_bytes_(like.record_bytes_),
      records_(std::move(records)) {}

const InputTensor& Tokens::Find(Role role) const {
  return inputs_.at(std::ranges::find(inputs_, role, &InputTensor::role) - inputs_.begin());
}

}  // namespace rondo::test
