#include "kernels/cpu/recurrent.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>

#include "kernels/cpu/low_rank.h"
#include "kernels/cpu/selective_scan.h"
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
        group_size_(spec_.heads_per_key_head()),
        size_(int64_t{spec_.value_dim} * op_.slot.pitch),
        decay_pitch_(op_.slot.decay_pitch),
        target_(StateIn(arguments.pool, arguments.segment.write_slot)) {
    scratch.resize(std::max<size_t>(scratch.size(), size_));
    state_ = {.data = scratch.data(),
              .rows = spec_.value_dim,
              .pitch = op_.slot.pitch,
              .channel_decay = HasChannelDecay(spec_.family)};
  }

  void Load() {
    if (arguments_.segment.read_slot == kNoSlot) {
      std::fill_n(state_.data, size_, 0);
      return;
    }
    float* source = StateIn(arguments_.pool, arguments_.segment.read_slot);
    std::vector<JournalEntry> journal(arguments_.segment.journal_length);
    for (int i = 0; i < std::ssize(journal); ++i) journal[i] = EntryIn(source, i);
    Replay(state_, source + head_ * size_, journal);
  }

  void Store() const { std::copy_n(state_.data, size_, target_ + head_ * size_); }

  void Record(int index) const {
    const JournalEntry entry = EntryIn(target_, index);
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
        .skip = IsStateSpace(spec_.family) ? op_.d[head_] : 0,
        .delta_rule = HasDeltaRule(spec_.family)};
    Vector outputs;
    TakeStep(state_, step, updates_.data(), outputs.data());
    const DType dtype = op_.record.fp32_output ? DType::kFp32 : spec_.dtype;
    Narrow(dtype, std::span(outputs).first(spec_.value_dim),
           arguments_.output + token * op_.record.output_bytes +
               head_ * spec_.value_dim * SizeOf(dtype));
  }

 private:
  using Vector = std::array<float, kMaxHeadDim>;

  JournalEntry EntryIn(float* slot, int entry) const {
    const SlotLayout& layout = op_.slot;
    const int64_t index = RingIndex(arguments_, entry);
    return {.key = slot + layout.keys + (key_head() * layout.ring + index) * layout.pitch,
            .decay = slot + layout.decays + (head_ * layout.ring + index) * decay_pitch_,
            .updates = slot + layout.updates + (head_ * layout.ring + index) * spec_.value_dim};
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
    decay_[0] = std::exp(gates.log_decay);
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
  alignas(64) Vector query_{};
  alignas(64) Vector key_{};
  alignas(64) Vector decay_{};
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

  float* base_state = StateIn(pool, segment.write_slot) + first;
  if (segment.persist == Persist::kStateThenEntries) std::ranges::copy(band, base_state);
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
  if (segment.persist == Persist::kState) std::ranges::copy(band, base_state);
}

}  // namespace

int NumParts(const OperatorSpec& spec) {
  if (HasElementDecay(spec.family)) return NumScanParts(spec);
  return HasVectorState(spec.family) ? CeilDiv(spec.width, kBandWidth) : spec.value_heads;
}

void AdvancePart(const PartArguments& arguments, std::vector<float>& scratch) {
  if (HasVectorState(arguments.op.spec.family)) return AdvanceBand(arguments);
  if (HasElementDecay(arguments.op.spec.family)) return AdvanceScanPart(arguments, scratch);
  if (HasLowRankUpdate(arguments.op.spec.family)) return AdvanceLowRankHead(arguments, scratch);
  RunSegment(arguments.segment, Head(arguments, scratch));
}

}  // namespace rondo::cpu
