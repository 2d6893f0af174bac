#include "kernels/cpu/low_rank.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "kernels/cpu/team.h"
#include "kernels/cpu/vectors.h"
#include "kernels/low_rank.h"

namespace rondo::cpu {
namespace {

// One value head of one segment, for RunSegment. It works on a copy that stays in cache.
class LowRankHead {
 public:
  LowRankHead(const PartArguments& arguments, std::vector<float>& scratch)
      : arguments_(arguments),
        op_(arguments.op),
        spec_(op_.spec),
        segment_(arguments.segment),
        band_{.head = arguments.part, .first_row = 0, .rows = spec_.value_dim},
        size_(int64_t{band_.rows} * op_.slot.pitch),
        trapezoidal_(IsTrapezoidal(spec_.family)) {
    const int64_t step_floats = low_rank::StepFloats(op_.slot, band_.rows);
    scratch.resize(std::max<size_t>(scratch.size(), size_ + 2 * step_floats));
    state_ = {.data = scratch.data(),
              .rows = band_.rows,
              .pitch = op_.slot.pitch,
              .channel_decay = HasChannelDecay(spec_.family)};
    // The zeros are the steps' padding, and the carry of a new session.
    float* steps = state_.data + size_;
    std::fill_n(steps, 2 * step_floats, 0);
    steps_ = {low_rank::StepAt(steps, op_.slot, band_.rows),
              low_rank::StepAt(steps + step_floats, op_.slot, band_.rows)};
    last_ = steps_[1];
    std::fill_n(no_decay_.begin(), state_.pitch, 1);
  }

  void Load() {
    if (segment_.read_slot == kNoSlot) {
      std::fill_n(state_.data, size_, 0);
      return;
    }
    const low_rank::BandInSlot source = In(segment_.read_slot);
    std::copy_n(source.BaseState(), size_, state_.data);
    if (trapezoidal_) last_ = source.Carry();
    for (int entry = 0; entry < segment_.journal_length; ++entry) {
      Apply(trapezoidal_ ? Derive(source.EntryOfMamba3(entry), entry)
                         : Derive(source.EntryOfRwkv7(entry)));
    }
  }

  void Store() const {
    const low_rank::BandInSlot target = In(segment_.write_slot);
    std::copy_n(state_.data, size_, target.BaseState());
    if (!trapezoidal_) return;
    low_rank::CopyKeysAndAngles<ThreadTeam>(op_, last_, target.Carry());
    low_rank::CopyUpdates<ThreadTeam>(op_, band_, last_, target.Carry());
  }

  void Record(int index) const {
    const low_rank::BandInSlot target = In(segment_.write_slot);
    if (trapezoidal_) {
      ReaderOf(index - segment_.journal_length).RecordMamba3(last_, target.EntryOfMamba3(index));
    } else {
      low_rank::CopyEntry<ThreadTeam>(op_, band_, EntryIn(steps_[0]), target.EntryOfRwkv7(index));
    }
  }

  void Consume(int token) {
    const low_rank::Step& step =
        trapezoidal_ ? Mamba3StepAt(segment_.journal_length + token) : steps_[0];
    if (trapezoidal_) {
      ReaderOf(token).ReadMamba3(step);
      for (int j = 0; j < spec_.angles; ++j) low_rank::Rotate(op_, j, last_, step);
      Apply(step);
    } else {
      ReaderOf(token).ReadRwkv7(step);
      Apply(Derive(EntryIn(step)));
    }

    const DType dtype = op_.record.fp32_output ? DType::kFp32 : spec_.dtype;
    for (int64_t i = 0; i < spec_.readouts(); ++i) {
      Vector outputs;
      MultiplyRows(state_, step.Query(i), outputs.data());
      for (int r = 0; trapezoidal_ && r < band_.rows; ++r) {
        outputs[r] += op_.d[band_.head] * step.Updates(i)[r];
      }
      Narrow(dtype, std::span(outputs).first(band_.rows),
             arguments_.output + token * op_.record.output_bytes +
                 (i * spec_.value_heads + band_.head) * band_.rows * SizeOf(dtype));
    }
  }

 private:
  using Vector = std::array<float, kMaxHeadDim>;
  static constexpr int kMaxProducts = 2 * kMaxMimoRank;

  low_rank::BandInSlot In(Slot slot) const {
    return {op_, band_, StateIn(arguments_.pool, slot), segment_.journal_start};
  }

  low_rank::TokenReader<ThreadTeam> ReaderOf(int token) const {
    return {op_, band_, arguments_.input + token * op_.record.input_bytes};
  }

  // `index` counts the journal's entries, and then the tokens.
  const low_rank::Step& Mamba3StepAt(int index) const { return steps_[index % 2]; }

  const low_rank::Step& Derive(const low_rank::Mamba3Entry& entry, int index) const {
    const low_rank::Step& step = Mamba3StepAt(index);
    low_rank::DeriveMamba3Step<ThreadTeam>(op_, band_, entry, step);
    for (int j = 0; j < spec_.angles; ++j) low_rank::RotateKeys(op_, j, step);
    return step;
  }

  // Expands a journal entry of `rwkv7` into a step, whose first update depends on the state.
  const low_rank::Step& Derive(const low_rank::Rwkv7Entry& entry) {
    const low_rank::Step& step = steps_[1];
    low_rank::CopyEntry<ThreadTeam>(op_, band_, entry, EntryIn(step));
    low_rank::DeriveRwkv7Step<ThreadTeam>(op_, band_.head, step);
    MultiplyRows(state_, step.Query(1), step.Updates(0));
    for (float& recalled : std::span(step.Updates(0), band_.rows)) recalled = -recalled;
    return step;
  }

  // Applies the step as a series of rank-one updates, of which only the first decays the state.
  void Apply(const low_rank::Step& step) {
    std::array<JournalEntry, kMaxProducts> products;
    std::array<Vector, kMaxProducts> updates;
    size_t count = 0;
    const auto add = [&](const low_rank::Step& from, float weight) {
      for (int i = 0; i < op_.slot.rank; ++i, ++count) {
        for (int r = 0; r < band_.rows; ++r) updates[count][r] = weight * from.Updates(i)[r];
        products[count] = {from.Key(i), no_decay_.data(), updates[count].data()};
      }
    };
    float* weights = step.decay + spec_.angles;
    if (trapezoidal_) add(last_, weights[kLastTokenWeight]);
    add(step, trapezoidal_ ? weights[kTokenWeight] : 1);
    products.front().decay = trapezoidal_ ? &weights[kStateWeight] : step.decay;
    Replay(state_, state_.data, std::span(products).first(count));
    last_ = step;
  }

  const PartArguments& arguments_;
  const OperatorView& op_;
  const OperatorSpec& spec_;
  const Segment& segment_;
  const low_rank::Band band_;
  const int64_t size_;
  const bool trapezoidal_;
  HeadState state_;
  // `mamba3` alternates between the two, since a step needs the one before it. `rwkv7` reads its
  // token into the first, and derives its step in the second.
  std::array<low_rank::Step, 2> steps_;
  low_rank::Step last_;
  Vector no_decay_;
};

}  // namespace

void AdvanceLowRankHead(const PartArguments& arguments, std::vector<float>& scratch) {
  RunSegment(arguments.segment, LowRankHead(arguments, scratch));
}

}  // namespace rondo::cpu
