// An operator as data: its family, its sizes, and the tensors that follow from them.
// docs/operators.md has the mathematics.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>
#include <vector>

#include "kernels/dtype.h"

namespace rondo {

enum class Family { kKda, kGdn, kGla, kSimpleGla, kSsd, kDiagonal };

// How `kda` and `gdn` turn their input `g` into a log-decay. `gla` and `simple_gla` are always
// kLog.
enum class Gate { kLog, kSoftplus, kBounded };

// The largest key_dim and value_dim.
inline constexpr int kMaxHeadDim = 512;

// Every function that takes a spec requires a valid one: positive sizes, head dimensions of at
// most kMaxHeadDim, value_heads a multiple of key_heads, and options left at their defaults where
// the family has no use for them.
struct OperatorSpec {
  Family family = Family::kKda;
  DType dtype = DType::kBf16;
  bool drafts = true;  // Whether slots have room for tokens that may yet be taken back.

  // All families but `diagonal`.
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  float q_scale = 1;  // Applied as given: see DefaultQueryScale.

  // `kda` and `gdn`.
  Gate gate = Gate::kLog;
  float lower_bound = 0;  // Negative with Gate::kBounded.
  float beta_scale = 1;   // 2 allows negative eigenvalues.

  // `ssd`: the limits of the step size.
  float dt_min = 0;
  float dt_max = std::numeric_limits<float>::infinity();

  // `diagonal`.
  int width = 0;
};

constexpr bool HasDeltaRule(Family family) {
  return family == Family::kKda || family == Family::kGdn;
}

constexpr bool HasChannelDecay(Family family) {
  return family == Family::kKda || family == Family::kGla;
}

// "kda", "gdn", "gla", "simple_gla", "ssd" or "diagonal".
std::string_view NameOf(Family family);

// 1 for `ssd` and `diagonal`, otherwise key_dim to the power -1/2.
float DefaultQueryScale(Family family, int key_dim);

using Shape = std::vector<int64_t>;

int64_t NumElements(const Shape& shape);

// The part that an input plays in the recurrence, whatever its family calls it.
enum class Role { kQuery, kKey, kValue, kGate, kBeta };

struct InputTensor {
  std::string_view name;
  Role role;
  Shape shape;     // Of one token.
  int64_t offset;  // Bytes from the start of a token's record.
  // The values that kernels accept. Both bounds are finite and inclusive.
  float min = std::numeric_limits<float>::lowest();
  float max = std::numeric_limits<float>::max();
};

// All inputs of one token lie together in a record, so a run of tokens is one range of bytes and
// moves in one copy. Padding within a record may hold anything.
std::vector<InputTensor> InputTensors(const OperatorSpec& spec);
int64_t InputBytesPerToken(const OperatorSpec& spec);

// Outputs are dense.
Shape OutputShape(const OperatorSpec& spec);
int64_t OutputBytesPerToken(const OperatorSpec& spec);

// The canonical fp32 state: [value_heads, value_dim, key_dim], or [width].
Shape StateShape(const OperatorSpec& spec);
int64_t StateBytes(const OperatorSpec& spec);

// Learned values. One that the operator does not have is empty.
struct OperatorParameters {
  std::vector<float> a_log;
  std::vector<float> dt_bias;
  std::vector<float> d;
};

struct ParameterTensor {
  std::string_view name;
  Shape shape;
  std::vector<float> OperatorParameters::* values;
};

std::vector<ParameterTensor> ParameterTensors(const OperatorSpec& spec);

struct Operator {
  OperatorSpec spec;
  OperatorParameters parameters;
};

}  // namespace rondo
