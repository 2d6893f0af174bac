#include "kernels/cpu/selective_scan.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "kernels/cpu/vectors.h"
#include "kernels/round_up.h"

namespace rondo::cpu {
namespace {

constexpr int kBandRows = 128;

int BandsPerHead(const OperatorSpec& spec) { return CeilDiv(spec.value_dim, kBandRows); }

// One band of rows of one segment, for RunSegment. It works on a copy that stays in cache.
class ScanBand {
 public:
  ScanBand(const PartArguments& arguments, std::vector<float>& scratch)
      : arguments_(arguments),
        op_(arguments.op),
        spec_(op_.spec),
        segment_(arguments.segment),
        head_(arguments.part / BandsPerHead(spec_)),
        key_head_(head_ / spec_.heads_per_key_head()),
        row_in_head_(arguments.part % BandsPerHead(spec_) * kBandRows),
        first_row_(head_ * spec_.value_dim + row_in_head_),
        rows_(std::min(kBandRows, spec_.value_dim - row_in_head_)),
        size_(int64_t{rows_} * op_.slot.pitch) {
    scratch.resize(std::max<size_t>(scratch.size(), size_));
    state_ = {.data = scratch.data(), .rows = rows_, .pitch = op_.slot.pitch};
  }

  void Load() {
    if (segment_.read_slot == kNoSlot) {
      std::fill_n(state_.data, size_, 0);
      return;
    }
    std::copy_n(BaseStateIn(segment_.read_slot), size_, state_.data);
    for (int i = 0; i < segment_.journal_length; ++i) Apply(EntryIn(segment_.read_slot, i));
  }

  void Store() const { std::copy_n(state_.data, size_, BaseStateIn(segment_.write_slot)); }

  void Record(int index) const {
    const Entry entry = EntryIn(segment_.write_slot, index);
    const bool leads_key_head = first_row_ * spec_.key_heads == key_head_ * op_.slot.rows;
    if (leads_key_head) std::copy_n(key_.begin(), state_.pitch, entry.key);
    std::copy_n(sizes_.begin(), rows_, entry.sizes);
    std::copy_n(updates_.begin(), rows_, entry.updates);
  }

  void Consume(int token) {
    const std::byte* record = arguments_.input + token * op_.record.input_bytes;
    const auto read = [&](int64_t tensor, int64_t first, int count, std::span<float> to) {
      Widen(spec_.dtype, record + tensor + first * SizeOf(spec_.dtype), to.first(count));
    };
    PerRow x;
    read(op_.record.query, key_head_ * spec_.key_dim, spec_.key_dim, query_);
    read(op_.record.key, key_head_ * spec_.key_dim, spec_.key_dim, key_);
    read(op_.record.value, first_row_, rows_, x);
    read(op_.record.gate, first_row_, rows_, sizes_);

    for (int row = 0; row < rows_; ++row) sizes_[row] += op_.dt_bias[first_row_ + row];
    ApplySoftplus(std::span(sizes_).first(rows_));
    for (int row = 0; row < rows_; ++row) {
      sizes_[row] = std::clamp(sizes_[row], spec_.dt_min, spec_.dt_max);
      updates_[row] = sizes_[row] * x[row];
    }
    Apply({key_.data(), sizes_.data(), updates_.data()});

    for (int row = 0; row < rows_; ++row) {
      outputs_[row] = outputs_[row] * spec_.q_scale + op_.d[first_row_ + row] * x[row];
    }
    const DType dtype = op_.record.fp32_output ? DType::kFp32 : spec_.dtype;
    Narrow(dtype, std::span(outputs_).first(rows_),
           arguments_.output + token * op_.record.output_bytes + first_row_ * SizeOf(dtype));
  }

 private:
  using PerRow = std::array<float, kBandRows>;
  using PerColumn = std::array<float, kMaxHeadDim>;

  struct Entry {
    float* key;
    float* sizes;
    float* updates;
  };

  float* BaseStateIn(Slot slot) const {
    return StateIn(arguments_.pool, slot) + first_row_ * op_.slot.pitch;
  }

  Entry EntryIn(Slot slot, int entry) const {
    const SlotLayout& layout = op_.slot;
    float* start = StateIn(arguments_.pool, slot);
    const int64_t index = (segment_.journal_start + entry) & (layout.ring - 1);
    const int64_t rows = (head_ * layout.ring + index) * spec_.value_dim + row_in_head_;
    return {.key = start + layout.keys + (key_head_ * layout.ring + index) * layout.pitch,
            .sizes = start + layout.decays + rows,
            .updates = start + layout.updates + rows};
  }

  void Apply(const Entry& entry) {
    TakeSelectiveStep(state_,
                      {.rates = op_.rate + first_row_ * op_.slot.pitch,
                       .sizes = entry.sizes,
                       .updates = entry.updates,
                       .key = entry.key,
                       .query = query_.data()},
                      outputs_.data());
  }

  const PartArguments& arguments_;
  const OperatorView& op_;
  const OperatorSpec& spec_;
  const Segment& segment_;
  const int64_t head_;
  const int64_t key_head_;
  const int row_in_head_;
  const int64_t first_row_;  // Among those of all heads.
  const int rows_;
  const int64_t size_;
  HeadState state_;
  // Zeroed, so that the padding of a row stays zero.
  PerColumn query_{};
  PerColumn key_{};
  PerRow sizes_;
  PerRow updates_;
  PerRow outputs_;
};

}  // namespace

int NumScanParts(const OperatorSpec& spec) { return spec.value_heads * BandsPerHead(spec); }

void AdvanceScanPart(const PartArguments& arguments, std::vector<float>& scratch) {
  RunSegment(arguments.segment, ScanBand(arguments, scratch));
}

}  // namespace rondo::cpu
