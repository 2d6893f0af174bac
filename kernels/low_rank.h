// The steps of `rwkv7` and `mamba3`, apart from the state itself: how a token becomes a step, and
// where steps are kept. Shared by the CPU and CUDA kernels. For each row s of a head's state, and
// with `last` the step before:
//
//   rwkv7   updates[0] = -s . queries[1]
//           s = s * decay + the sum of updates[i] * keys[i]
//           output = s . queries[0]
//
//   mamba3  s = s * decay[kStateWeight]
//             + decay[kLastTokenWeight] * the sum of last.updates[i] * last.keys[i]
//             + decay[kTokenWeight] * the sum of updates[i] * keys[i]
//           output[i] = s . queries[i] + D * updates[i]
//
// So a base state of `mamba3` comes with a carry: the keys, updates and angles of its last step.
//
// A step is large beside the state, so a journal entry holds only the vectors from which the step
// follows, and replay derives it again.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include "kernels/gates.h"
#include "kernels/operator_view.h"
#include "kernels/round_up.h"
#include "kernels/segment.h"
#include "kernels/team.h"

namespace rondo::low_rank {

// Constants of `rwkv7`.
inline constexpr float kLeastLogDecay = -0.60653066F;  // -exp(-1/2), with the sigmoid gate.
inline constexpr float kLeastKeyNorm = 1e-12F;

// Some consecutive rows of a value head.
struct Band {
  int head;
  int first_row;
  int rows;
};

// A view of a band's step, in a slot or in a kernel's scratch. Only scratch has queries. Keys
// and queries have the slot's pitch, and their padding holds zeros.
struct Step {
  constexpr float* Key(int64_t i) const { return keys + i * key_stride; }
  constexpr float* Query(int64_t i) const { return queries + i * key_stride; }
  constexpr float* Updates(int64_t i) const { return updates + i * update_stride; }

  float* keys;
  float* queries;
  float* decay;
  float* updates;
  int key_stride;
  int update_stride;
};

// The size of the scratch for one step of a band of at most `rows` rows.
constexpr int StepFloats(const SlotLayout& slot, int rows) {
  return RoundUp(slot.rank * (2 * slot.pitch + rows) + slot.decay_pitch, kFloatsPerVector);
}

constexpr Step StepAt(float* scratch, const SlotLayout& slot, int rows) {
  const int64_t key_floats = int64_t{slot.rank} * slot.pitch;
  return {.keys = scratch,
          .queries = scratch + key_floats,
          .decay = scratch + 2 * key_floats,
          .updates = scratch + 2 * key_floats + slot.decay_pitch,
          .key_stride = slot.pitch,
          .update_stride = rows};
}

// A view of a band's part of a journal entry of `rwkv7`: a token's inputs, after their gates.
struct Rwkv7Entry {
  float* key;
  float* rate;
  float* decay;
  float* values;
};

// In a slot the four lie end to end, each from a 16-byte boundary.
constexpr int Rwkv7EntryFloats(int pitch, int value_dim) {
  return 3 * pitch + RoundUp(value_dim, kFloatsPerVector);
}

// The places within a step's scratch where DeriveRwkv7Step expects to find an entry.
constexpr Rwkv7Entry EntryIn(const Step& step) {
  return {.key = step.Key(1), .rate = step.Key(0), .decay = step.decay, .values = step.Updates(1)};
}

// A view of a band's part of a journal entry of `mamba3`. Its keys and values are the token's B and
// x as they arrived, so the value heads of one key head share their keys.
struct Mamba3Entry {
  constexpr float* Key(int64_t i) const { return keys + i * key_stride; }

  float* keys;
  float* decay;  // As in the step.
  float* values;
  int key_stride;
};

// The band's part of what a segment finds, or leaves, in one slot.
class BandInSlot {
 public:
  constexpr BandInSlot(const OperatorView& op, Band band, float* slot, int journal_start)
      : op_(op), band_(band), slot_(slot), journal_start_(journal_start) {}

  constexpr float* BaseState() const {
    return slot_ + (int64_t{band_.head} * op_.spec.value_dim + band_.first_row) * op_.slot.pitch;
  }

  constexpr Step Carry() const {
    const SlotLayout& layout = op_.slot;
    const int64_t first = int64_t{band_.head} * layout.rank;
    return {.keys = slot_ + layout.last_keys + first * layout.pitch,
            .decay = slot_ + layout.angles + int64_t{band_.head} * op_.spec.angles,
            .updates = slot_ + layout.last_values + first * op_.spec.value_dim + band_.first_row,
            .key_stride = layout.pitch,
            .update_stride = op_.spec.value_dim};
  }

  constexpr Rwkv7Entry EntryOfRwkv7(int entry) const {
    const SlotLayout& layout = op_.slot;
    const int64_t pitch = layout.pitch;
    const int64_t index = int64_t{band_.head} * layout.ring + Place(entry);
    float* key = slot_ + layout.keys + index * Rwkv7EntryFloats(layout.pitch, op_.spec.value_dim);
    return {key, key + pitch, key + 2 * pitch, key + 3 * pitch + band_.first_row};
  }

  constexpr Mamba3Entry EntryOfMamba3(int entry) const {
    const SlotLayout& layout = op_.slot;
    const auto index = [&](int64_t head) { return head * layout.ring + Place(entry); };
    const int key_head = band_.head / op_.spec.heads_per_key_head();
    return {
        .keys = slot_ + layout.keys + index(key_head) * layout.pitch,
        .decay = slot_ + layout.decays + index(band_.head) * layout.decay_pitch,
        .values = slot_ + layout.updates + index(band_.head) * op_.spec.value_dim + band_.first_row,
        .key_stride = op_.spec.key_heads * layout.ring * layout.pitch};
  }

 private:
  constexpr int Place(int entry) const { return (journal_start_ + entry) & (op_.slot.ring - 1); }

  const OperatorView& op_;
  const Band band_;
  float* const slot_;
  const int journal_start_;
};

// Copies the part of a carry that all bands of a head share.
template <Team T>
RONDO_HOST_DEVICE void CopyKeysAndAngles(const OperatorView& op, const Step& from, const Step& to) {
  for (int i = 0; i < op.slot.rank; ++i) {
    for (int c = T::Member(); c < op.slot.pitch; c += T::kSize) to.Key(i)[c] = from.Key(i)[c];
  }
  for (int c = T::Member(); c < op.spec.angles; c += T::kSize) to.decay[c] = from.decay[c];
}

template <Team T>
RONDO_HOST_DEVICE void CopyUpdates(const OperatorView& op, Band band, const Step& from,
                                   const Step& to) {
  for (int i = 0; i < op.slot.rank; ++i) {
    for (int r = T::Member(); r < band.rows; r += T::kSize) to.Updates(i)[r] = from.Updates(i)[r];
  }
}

template <Team T>
RONDO_HOST_DEVICE void CopyEntry(const OperatorView& op, Band band, const Rwkv7Entry& from,
                                 const Rwkv7Entry& to) {
  for (int c = T::Member(); c < op.spec.key_dim; c += T::kSize) {
    to.key[c] = from.key[c];
    to.rate[c] = from.rate[c];
    to.decay[c] = from.decay[c];
  }
  for (int r = T::Member(); r < band.rows; r += T::kSize) to.values[r] = from.values[r];
}

// A GPU's expf errs to one side near 1, which adds up over a long memory. This does not.
RONDO_HOST_DEVICE float DecayOf(float log_decay) { return 1 + expm1f(log_decay); }

// The key under which `rwkv7` adds its value, for a channel that erases at `rate`.
RONDO_HOST_DEVICE float AddedKey(float key, float rate, float k_a) {
  return key * (1 + (rate - 1) * k_a);
}

// Turns EntryIn(step) into the step, in place. It does not set queries[0], which comes from the
// token, or updates[0], which needs the state.
template <Team T>
RONDO_HOST_DEVICE void DeriveRwkv7Step(const OperatorView& op, int head, const Step& step) {
  const Rwkv7Entry entry = EntryIn(step);
  const int first = head * op.spec.key_dim;
  float squares = 0;
  for (int c = T::Member(); c < op.spec.key_dim; c += T::kSize) {
    const float x = entry.key[c] * op.k_k[first + c];
    squares += x * x;
  }
  const float norm = fmaxf(sqrtf(T::Sum(squares)), kLeastKeyNorm);

  for (int c = T::Member(); c < op.spec.key_dim; c += T::kSize) {
    const float key = entry.key[c];
    const float rate = entry.rate[c];
    const float unit_key = key * op.k_k[first + c] / norm;
    step.Query(1)[c] = unit_key;
    step.Key(0)[c] = unit_key * rate;
    step.Key(1)[c] = AddedKey(key, rate, op.k_a[first + c]);
  }
}

// Fills in the weights of a `mamba3` step of this size, from its inputs `A` and `trap`.
RONDO_HOST_DEVICE void WeighStep(const OperatorSpec& spec, float size, float a, float trap,
                                 float* weights) {
  const float heavy_tail = a >= 0 ? 1 + a : 1 / (1 - a);
  const float rate = fmaxf(spec.gate == Gate::kSoftplus ? Softplus(a) : heavy_tail, spec.min_rate);
  const float decay = DecayOf(-rate * size);
  const float share = Beta(spec, trap);
  weights[kStateWeight] = decay;
  weights[kLastTokenWeight] = (1 - share) * size * decay;
  weights[kTokenWeight] = share * size;
}

// How far a step of this size rotates a pair of channels.
RONDO_HOST_DEVICE float RotationOf(float angle_input, float size) {
  return std::numbers::pi_v<float> * tanhf(angle_input) * size;
}

// Angles stay within a half turn of 0, where they are most precise.
RONDO_HOST_DEVICE float AddAngles(float angle, float rotation) {
  return remainderf(angle + rotation, 2 * std::numbers::pi_v<float>);
}

// Fills in a `mamba3` step's updates, and its keys before their rotation. key_at(rank, channel) and
// value_at(row) give the token's B and x.
template <Team T, typename KeyAt, typename ValueAt>
RONDO_HOST_DEVICE void DeriveMamba3Products(const OperatorView& op, Band band, KeyAt key_at,
                                            ValueAt value_at, const Step& step) {
  const OperatorSpec& spec = op.spec;
  for (int i = 0; i < op.slot.rank; ++i) {
    const int of_head = band.head * op.slot.rank + i;
    for (int c = T::Member(); c < spec.key_dim; c += T::kSize) {
      step.Key(i)[c] = key_at(i, c) + op.b_bias[of_head * spec.key_dim + c];
    }
    const int first_weight = of_head * spec.value_dim + band.first_row;
    for (int r = T::Member(); r < band.rows; r += T::kSize) {
      step.Updates(i)[r] = value_at(r) * (spec.mimo_rank > 0 ? op.mimo_x[first_weight + r] : 1);
    }
  }
}

// Turns an entry into its step, without queries. RotateKeys finishes it.
template <Team T>
RONDO_HOST_DEVICE void DeriveMamba3Step(const OperatorView& op, Band band, const Mamba3Entry& entry,
                                        const Step& step) {
  for (int c = T::Member(); c < op.slot.decay_pitch; c += T::kSize) step.decay[c] = entry.decay[c];
  DeriveMamba3Products<T>(
      op, band, [&](int i, int c) { return entry.Key(i)[c]; },
      [&](int r) { return entry.values[r]; }, step);
}

// One token's inputs, as a band sees them.
template <Team T>
class TokenReader {
 public:
  RONDO_HOST_DEVICE TokenReader(const OperatorView& op, Band band, const std::byte* record)
      : op_(op),
        spec_(op.spec),
        band_(band),
        record_(record),
        key_head_(band.head / spec_.heads_per_key_head()) {}

  // Fills in queries[0] and EntryIn(step).
  RONDO_HOST_DEVICE void ReadRwkv7(const Step& step) const {
    const Rwkv7Entry entry = EntryIn(step);
    const int first = band_.head * spec_.key_dim;
    for (int c = T::Member(); c < spec_.key_dim; c += T::kSize) {
      const float w = At(op_.record.gate, first + c);
      step.Query(0)[c] = OfKeyHead(op_.record.query, 0, c) * spec_.q_scale;
      entry.key[c] = OfKeyHead(op_.record.key, 0, c);
      entry.rate[c] = Beta(spec_, At(op_.record.beta, first + c));
      entry.decay[c] = DecayOf(spec_.gate == Gate::kLog ? w : kLeastLogDecay * Sigmoid(w));
    }
    for (int r = T::Member(); r < band_.rows; r += T::kSize) entry.values[r] = Value(r);
  }

  // Leaves the angles as this token's own rotations, for Rotate to finish.
  RONDO_HOST_DEVICE void ReadMamba3(const Step& step) const {
    const int head = band_.head;
    const float size = ClampedStep(spec_, At(op_.record.gate, head) + op_.dt_bias[head]);
    if (T::Member() == 0) {
      WeighStep(spec_, size, At(op_.record.rate, head), At(op_.record.beta, head),
                step.decay + spec_.angles);
    }
    for (int j = T::Member(); j < spec_.angles; j += T::kSize) {
      step.decay[j] = RotationOf(At(op_.record.angle, j), size);
    }

    DeriveMamba3Products<T>(
        op_, band_, [&](int i, int c) { return OfKeyHead(op_.record.key, i, c); },
        [&](int r) { return Value(r); }, step);
    for (int i = 0; i < op_.slot.rank; ++i) {
      const int first_bias = (head * op_.slot.rank + i) * spec_.key_dim;
      const float* biases = op_.c_bias + first_bias;
      for (int c = T::Member(); c < spec_.key_dim; c += T::kSize) {
        step.Query(i)[c] = (OfKeyHead(op_.record.query, i, c) + biases[c]) * spec_.q_scale;
      }
    }
  }

  // Writes the token's journal entry. `step` is the token's, after Rotate.
  RONDO_HOST_DEVICE void RecordMamba3(const Step& step, const Mamba3Entry& entry) const {
    for (int c = T::Member(); c < op_.slot.decay_pitch; c += T::kSize)
      entry.decay[c] = step.decay[c];
    for (int r = T::Member(); r < band_.rows; r += T::kSize) entry.values[r] = Value(r);
    if (band_.head % spec_.heads_per_key_head() > 0) return;
    for (int i = 0; i < op_.slot.rank; ++i) {
      for (int c = T::Member(); c < spec_.key_dim; c += T::kSize)
        entry.Key(i)[c] = OfKeyHead(op_.record.key, i, c);
    }
  }

 private:
  RONDO_HOST_DEVICE float At(int64_t tensor, int index) const {
    return T::Load(spec_.dtype, record_ + tensor, index);
  }

  RONDO_HOST_DEVICE float OfKeyHead(int64_t tensor, int readout, int column) const {
    return At(tensor, (readout * spec_.key_heads + key_head_) * spec_.key_dim + column);
  }

  RONDO_HOST_DEVICE float Value(int row) const {
    return At(op_.record.value, band_.head * spec_.value_dim + band_.first_row + row);
  }

  const OperatorView& op_;
  const OperatorSpec& spec_;
  const Band band_;
  const std::byte* const record_;
  const int key_head_;
};

// The rotation of one pair of channels of `mamba3`.
class PairRotation {
 public:
  RONDO_HOST_DEVICE PairRotation(const OperatorSpec& spec, int pair, float angle)
      : first_(spec.mimo_rank == 0 ? 2 * pair : pair),
        second_(first_ + (spec.mimo_rank == 0 ? 1 : spec.key_dim / 2)),
        cosine_(cosf(angle)),
        sine_(sinf(angle)) {}

  // The roundings are explicit, so that a replayed step has the bits of the original one.
  RONDO_HOST_DEVICE void Apply(float* vector) const {
    const float x = vector[first_];
    const float y = vector[second_];
    vector[first_] = fmaf(x, cosine_, -y * sine_);
    vector[second_] = fmaf(x, sine_, y * cosine_);
  }

 private:
  const int first_;
  const int second_;
  const float cosine_;
  const float sine_;
};

// Adds the last step's angle `j` to this one's, and rotates that pair of channels of each key and
// query by the sum.
RONDO_HOST_DEVICE void Rotate(const OperatorView& op, int j, const Step& last, const Step& step) {
  step.decay[j] = AddAngles(last.decay[j], step.decay[j]);
  const PairRotation rotation(op.spec, j, step.decay[j]);
  for (int i = 0; i < op.slot.rank; ++i) {
    rotation.Apply(step.Key(i));
    rotation.Apply(step.Query(i));
  }
}

// The same for a replayed step, whose angles are already sums.
RONDO_HOST_DEVICE void RotateKeys(const OperatorView& op, int j, const Step& step) {
  const PairRotation rotation(op.spec, j, step.decay[j]);
  for (int i = 0; i < op.slot.rank; ++i) rotation.Apply(step.Key(i));
}

}  // namespace rondo::low_rank
