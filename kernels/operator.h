// An operator as data: its family, its sizes, and the tensors that follow from them.
// docs/operators.md has the mathematics.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "kernels/dtype.h"
#include "kernels/family.h"

namespace rondo {

// The function through which an input sets the decay.
enum class Gate { kLog, kSoftplus, kBounded, kSigmoid, kHeavyTail };

std::string_view NameOf(Gate gate);

// Empty for a family that has no choice, whose spec says kLog.
std::vector<Gate> GatesOf(Family family);

// The largest key_dim and value_dim.
inline constexpr int kMaxHeadDim = 512;
// The rows of `mamba1` are independent, so its limit is on value_heads * value_dim instead.
inline constexpr int kMaxScanRows = 1 << 17;
inline constexpr int kMaxMimoRank = 4;

// Every function that takes a spec requires a valid one: positive sizes within those limits,
// value_heads a multiple of key_heads, and options left at their defaults where the family has no
// use for them.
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

  // The families with a beta.
  Gate gate = Gate::kLog;
  float lower_bound = 0;       // Negative with Gate::kBounded.
  float beta_scale = 1;        // 2 allows negative eigenvalues.
  bool beta_as_given = false;  // Otherwise the input is a logit.

  // The state-space families: the limits of the step size.
  float dt_min = 0;
  float dt_max = std::numeric_limits<float>::infinity();

  // `diagonal`.
  int width = 0;

  // `mamba3`.
  int angles = 0;     // How many pairs of a key's channels rotate. At most key_dim / 2.
  int mimo_rank = 0;  // 0 in the single-input form. Otherwise key_dim is even.
  float min_rate = 0;

  // How many value heads share each key head.
  constexpr int heads_per_key_head() const { return value_heads / key_heads; }
  // How many queries a value head has for a token, and so how many outputs.
  constexpr int readouts() const { return mimo_rank > 0 ? mimo_rank : 1; }
};

// key_dim to the power -1/2, or 1 for a family whose models do not scale their queries.
float DefaultQueryScale(Family family, int key_dim);

using Shape = std::vector<int64_t>;

int64_t NumElements(const Shape& shape);

// The part that an input plays in the recurrence, whatever its family calls it.
enum class Role { kQuery, kKey, kValue, kGate, kBeta, kRate, kAngle };
inline constexpr int kNumRoles = static_cast<int>(Role::kAngle) + 1;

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

// The carry: what a state also keeps of its last token, in a family whose steps need the token
// before. See kernels/low_rank.h.
struct CarryShapes {
  Shape keys;
  Shape values;
  Shape angles;
};

std::optional<CarryShapes> CarryShapesOf(const OperatorSpec& spec);

// The size of the state and its carry, which lie end to end in canonical form.
int64_t StateFloats(const OperatorSpec& spec);
int64_t StateBytes(const OperatorSpec& spec);

// Learned values. One that the operator does not have is empty.
struct OperatorParameters {
  std::vector<float> a_log;
  std::vector<float> dt_bias;
  std::vector<float> d;
  std::vector<float> k_k;
  std::vector<float> k_a;
  std::vector<float> b_bias;
  std::vector<float> c_bias;
  std::vector<float> mimo_x;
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
