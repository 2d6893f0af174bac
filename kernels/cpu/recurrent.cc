#include "kernels/cpu/recurrent.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>

#include "kernels/cpu/vectors.h"
#include "kernels/gates.h"
#include "kernels/round_up.h"

namespace rondo::cpu {
namespace {

constexpr int kBandWidth = 512;

int64_t RingIndex(const PartArguments& arguments, int entry) {
  return (arguments.segment.journal_start + entry) & (arguments.op.slot.ring - 1);
}

// One value head of one segment. It works on a copy of the head that stays in cache.
class Head {
 public:
  Head(const PartArguments& arguments, std::vector<float>& scratch)
      : arguments_(arguments),
        op_(arguments.op),
        spec_(op_.spec),
        head_(arguments.part),
        group_size_(spec_.value_heads / spec_.key_heads),
        size_(int64_t{spec_.value_dim} * op_.slot.pitch),
        decay_pitch_(HasChannelDecay(spec_.family) ? op_.slot.pitch : 1),
        target_(StateIn(arguments.pool, arguments.segment.write_slot)) {
    scratch.resize(std::max<size_t>(scratch.size(), size_));
    state_ = {.data = scratch.data(), .rows = spec_.value_dim, .pitch = op_.slot.pitch};
  }

  void Advance() {
    const Segment& segment = arguments_.segment;
    Load();
    if (segment.persist == Persist::kStateThenEntries) Store();
    for (int token = 0; token < segment.num_tokens; ++token) {
      Consume(token);
      if (segment.persist != Persist::kState) Record(segment.journal_length + token);
    }
    if (segment.persist == Persist::kState) Store();
  }

 private:
  using Vector = std::array<float, kMaxHeadDim>;

  struct Entry {
    float* key;
    float* decay;
    float* updates;
  };

  Entry EntryIn(float* slot, int entry) const {
    const SlotLayout& layout = op_.slot;
    const int64_t index = RingIndex(arguments_, entry);
    return {.key = slot + layout.keys + (key_head() * layout.ring + index) * layout.pitch,
            .decay = slot + layout.decays + (head_ * layout.ring + index) * decay_pitch_,
            .updates = slot + layout.updates + (head_ * layout.ring + index) * spec_.value_dim};
  }

  void Load() {
    if (arguments_.segment.read_slot == kNoSlot) {
      std::fill_n(state_.data, size_, 0);
      return;
    }
    float* source = StateIn(arguments_.pool, arguments_.segment.read_slot);
    std::copy_n(source + head_ * size_, size_, state_.data);
    for (int i = 0; i < arguments_.segment.journal_length; ++i) {
      const Entry entry = EntryIn(source, i);
      if (decay_pitch_ == 1) std::fill_n(decay_.begin(), state_.pitch, *entry.decay);
      Replay(state_, decay_pitch_ == 1 ? decay_.data() : entry.decay, entry.key, entry.updates);
    }
  }

  void Store() const { std::copy_n(state_.data, size_, target_ + head_ * size_); }

  void Record(int index) const {
    const Entry entry = EntryIn(target_, index);
    if (head_ % group_size_ == 0) std::copy_n(key_.begin(), state_.pitch, entry.key);
    std::copy_n(decay_.begin(), decay_pitch_, entry.decay);
    std::copy_n(updates_.begin(), spec_.value_dim, entry.updates);
  }

  void Consume(int token) {
    const std::byte* record = arguments_.input + token * op_.record.input_bytes;
    ReadKeyHead(record + op_.record.query, spec_.q_scale, query_);
    ReadKeyHead(record + op_.record.key, 1, key_);
    const Step step = {
        .query = query_.data(),
        .key = key_.data(),
        .decay = decay_.data(),
        .values = Read(record + op_.record.value, head_, spec_.value_dim, values_).data(),
        .beta = ReadGates(record),
        .skip = spec_.family == Family::kSsd ? op_.d[head_] : 0,
        .delta_rule = HasDeltaRule(spec_.family)};
    Vector outputs;
    TakeStep(state_, step, updates_.data(), outputs.data());
    Narrow(spec_.dtype, std::span(outputs).first(spec_.value_dim),
           arguments_.output + token * op_.record.output_bytes +
               head_ * spec_.value_dim * SizeOf(spec_.dtype));
  }

  std::span<float> Read(const std::byte* tensor, int64_t head, int size, Vector& to) const {
    const std::span values = std::span(to).first(size);
    Widen(spec_.dtype, tensor + head * size * SizeOf(spec_.dtype), values);
    return values;
  }

  void ReadKeyHead(const std::byte* tensor, float scale, Vector& to) const {
    const std::span values = Read(tensor, key_head(), spec_.key_dim, to);
    if (HasDeltaRule(spec_.family)) {
      scale *=
          InverseNorm(std::transform_reduce(values.begin(), values.end(), values.begin(), 0.0F));
    }
    for (float& x : values) x *= scale;
  }

  // Fills decay_, and returns beta.
  float ReadGates(const std::byte* record) {
    const float beta =
        HasDeltaRule(spec_.family) ? LoadElement(spec_.dtype, record + op_.record.beta, head_) : 0;
    if (HasChannelDecay(spec_.family)) {
      int64_t index = head_ * spec_.key_dim;
      for (float& g : Read(record + op_.record.gate, head_, spec_.key_dim, decay_)) {
        g = std::exp(LogDecay(spec_, LoadGateParameters(op_, arguments_.part, index++), g));
      }
      return Beta(spec_, beta);
    }
    const HeadGates gates =
        GatesOfHead(spec_, LoadGateParameters(op_, arguments_.part, head_),
                    LoadElement(spec_.dtype, record + op_.record.gate, head_), beta);
    std::fill_n(decay_.begin(), state_.pitch, std::exp(gates.log_decay));
    return gates.beta;
  }

  int64_t key_head() const { return head_ / group_size_; }

  const PartArguments& arguments_;
  const OperatorView& op_;
  const OperatorSpec& spec_;
  const int64_t head_;
  const int group_size_;
  const int64_t size_;
  const int decay_pitch_;
  float* const target_;
  HeadState state_;
  // Zeroed, so that the padding of a row stays zero.
  Vector query_{};
  Vector key_{};
  Vector decay_{};
  Vector values_;
  Vector updates_;
};

void AdvanceBand(const PartArguments& arguments) {
  const auto& [op, segment, part, pool, input, output] = arguments;
  const DType dtype = op.spec.dtype;
  const int first = part * kBandWidth;
  const int size = std::min(kBandWidth, op.spec.width - first);
  const auto entry = [&](Slot slot, int index) {
    return StateIn(pool, slot) + op.slot.updates + RingIndex(arguments, index) * op.spec.width +
           first;
  };

  std::array<float, kBandWidth> state{};
  std::array<float, kBandWidth> g;
  std::array<float, kBandWidth> m;
  const std::span band = std::span(state).first(size);
  if (segment.journal_length > 0) {
    std::copy_n(entry(segment.read_slot, segment.journal_length - 1), size, band.begin());
  } else if (segment.read_slot != kNoSlot) {
    std::copy_n(StateIn(pool, segment.read_slot) + first, size, band.begin());
  }

  float* checkpoint = StateIn(pool, segment.write_slot) + first;
  if (segment.persist == Persist::kStateThenEntries) std::ranges::copy(band, checkpoint);
  for (int token = 0; token < segment.num_tokens; ++token) {
    const std::byte* record = input + token * op.record.input_bytes + first * SizeOf(dtype);
    Widen(dtype, record + op.record.gate, std::span(g).first(size));
    Widen(dtype, record + op.record.value, std::span(m).first(size));
    Blend(band, g.data(), m.data());
    Narrow(dtype, band, output + token * op.record.output_bytes + first * SizeOf(dtype));
    if (segment.persist != Persist::kState) {
      std::ranges::copy(band, entry(segment.write_slot, segment.journal_length + token));
    }
  }
  if (segment.persist == Persist::kState) std::ranges::copy(band, checkpoint);
}

}  // namespace

int NumParts(const OperatorSpec& spec) {
  return spec.family == Family::kDiagonal ? CeilDiv(spec.width, kBandWidth) : spec.value_heads;
}

void AdvancePart(const PartArguments& arguments, std::vector<float>& scratch) {
  if (arguments.op.spec.family == Family::kDiagonal) return AdvanceBand(arguments);
  Head(arguments, scratch).Advance();
}

}  // namespace rondo::cpu
