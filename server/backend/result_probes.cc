#include "server/backend/result_probes.h"

#include <utility>
#include <variant>

#include "kernels/operator_view.h"
#include "server/backend/state_layout.h"

namespace rondo {

ResultProbes::ResultProbes(Program program, float* pool)
    : program_(std::move(program)), pool_(pool), output_(OutputSizeOf(program_, Readout::kOutput)) {
  const Network* network = NetworkOf(program_);
  dtype_ = network != nullptr ? network->dtype : std::get<Operator>(program_).spec.dtype;
  const StateLayout layout(program_);
  if (network != nullptr && network->vocabulary) {
    // Its last output has read every layer's state, and is a small fraction of their size.
    state_offset_ = layout.windows().back().offset;
    state_size_ = layout.windows().back().columns;
  } else if (!layout.recurrences().empty()) {
    const SlotLayout slot = SlotLayoutOf(layout.recurrences().front().spec);
    state_offset_ = layout.recurrences().front().offset;
    state_size_ = slot.rows * slot.pitch;
  }
}

void ResultProbes::Add(const TokenRun& run, const std::byte* output,
                       std::vector<Probe>& probes) const {
  if (run.not_finite == nullptr || run.num_tokens == 0) return;
  if (run.readout == Readout::kOutput) {
    probes.push_back({output, output_.For(run.num_tokens), dtype_, run.not_finite});
  } else if (run.readout != Readout::kNone) {
    probes.push_back({output, OutputSizeOf(program_, run.readout).For(run.num_tokens), DType::kFp32,
                      run.not_finite});
  }
  if (!run.check_state || state_size_ == 0) return;
  const float* state = StateIn(pool_, run.write_slot) + state_offset_;
  probes.push_back({reinterpret_cast<const std::byte*>(state), state_size_ * SizeOf(DType::kFp32),
                    DType::kFp32, run.not_finite});
}

}  // namespace rondo
