#include "server/backend/cuda/state_mover.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"

namespace rondo::cuda {
namespace {

// Pitches count floats.
absl::Status CopyPiece(const StateCopy& piece, void* to, int64_t to_pitch, const void* from,
                       int64_t from_pitch, cudaStream_t stream) {
  const size_t row_bytes = piece.columns * sizeof(float);
  return Check(
      to_pitch == from_pitch
          ? cudaMemcpyAsync(to, from, piece.rows * row_bytes, cudaMemcpyDefault, stream)
          : cudaMemcpy2DAsync(to, to_pitch * sizeof(float), from, from_pitch * sizeof(float),
                              row_bytes, piece.rows, cudaMemcpyDefault, stream),
      "copy a state");
}

bool IsLengthy(const StateForm& form, std::span<const StateTransfer> states) {
  constexpr size_t kQuickCalls = 32;  // They take about as long as starting a thread.
  return states.size() * (form.layout.recurrences().size() + form.layout.windows().size()) >
         kQuickCalls;
}

}  // namespace

absl::Status StateMover::Allocate(const BackendOptions& options) {
  return settles_.Allocate(options.max_batch_runs, "a lane");
}

// As many states as the scratch holds are settled at once, so that their copies follow without
// gaps.
Work StateMover::Export(const StateForm& form, ExportJob job, const JournalPlanner& planner) {
  const size_t group = scratch_bytes_ / form.slot_bytes();
  std::vector<Segment> settles;
  for (const StateTransfer& transfer : job.states) {
    const auto place = static_cast<int64_t>(settles.size() % group) * form.slot_bytes();
    settles.push_back(planner.PlanExport(transfer, Slot{static_cast<int64_t>(scratch_) + place}));
  }
  settles_.Clear();
  settles_.Add(settles);

  return {.lengthy = IsLengthy(form, job.states),
          .upload =
              [upload = settles_.Upload()](cudaStream_t stream) {
                return Check(cudaMemcpyAsync(upload.to, upload.from, upload.bytes,
                                             cudaMemcpyDefault, stream),
                             "copy to the GPU");
              },
          .download = [this, &form, group, states = std::move(job.states),
                       settles = std::move(settles)](cudaStream_t stream) -> absl::Status {
            for (size_t first = 0; first < states.size(); first += group) {
              const size_t count = std::min(group, states.size() - first);
              ABSL_RETURN_IF_ERROR(ExportGroup(form, std::span(states).subspan(first, count),
                                               std::span(settles).subspan(first, count),
                                               settles_.device() + first, stream));
            }
            return absl::OkStatus();
          }};
}

absl::Status StateMover::ExportGroup(const StateForm& form, std::span<const StateTransfer> states,
                                     std::span<const Segment> settles, const Segment* on_device,
                                     cudaStream_t stream) const {
  for (size_t i = 0; i < form.recurrences.size(); ++i) {
    const Batch batch = {.gpu = gpu_,
                         .op = form.recurrences[i],
                         .segments = on_device,
                         .num_segments = static_cast<int>(states.size()),
                         .pool = pool_ + form.layout.recurrences()[i].offset};
    ABSL_RETURN_IF_ERROR(Check(LaunchRecurrent(batch, stream), "settle a state"));
  }
  for (size_t i = 0; i < states.size(); ++i) {
    for (const StateCopy& piece : form.layout.Copies(states[i].draft_tokens, settles[i])) {
      const float* slot =
          StateIn(pool_, piece.is_checkpoint ? settles[i].write_slot : states[i].slot);
      ABSL_RETURN_IF_ERROR(CopyPiece(piece, states[i].state + piece.in_state * sizeof(float),
                                     piece.columns, slot + piece.in_slot, piece.pitch, stream));
    }
  }
  return absl::OkStatus();
}

Work StateMover::Import(const StateForm& form, ImportJob job, JournalPlanner& planner) const {
  for (const StateTransfer& transfer : job.states) planner.PlanImport(job.model, transfer);
  return {
      .lengthy = IsLengthy(form, job.states),
      .upload = [this, &form, states = std::move(job.states)](cudaStream_t stream) -> absl::Status {
        for (const StateTransfer& transfer : states) {
          ABSL_RETURN_IF_ERROR(ImportOne(form, transfer, stream));
        }
        return absl::OkStatus();
      }};
}

absl::Status StateMover::ImportOne(const StateForm& form, const StateTransfer& transfer,
                                   cudaStream_t stream) const {
  float* slot = StateIn(pool_, transfer.slot);
  const SlotLayout& layout = form.recurrences.front().slot;
  if (layout.pitch != layout.columns) {
    ABSL_RETURN_IF_ERROR(
        Check(cudaMemsetAsync(slot, 0, form.slot_bytes(), stream), "clear a slot"));
  }
  for (const StateCopy& piece : form.layout.Copies(transfer.draft_tokens, Segment{})) {
    ABSL_RETURN_IF_ERROR(CopyPiece(piece, slot + piece.in_slot, piece.pitch,
                                   transfer.state + piece.in_state * sizeof(float), piece.columns,
                                   stream));
  }
  return absl::OkStatus();
}

Work StateMover::Fork(const StateForm& form, const ForkJob& job, JournalPlanner& planner) const {
  planner.NoteFork(job);
  return {.compute = [to = StateIn(pool_, job.to), from = StateIn(pool_, job.from),
                      bytes = form.slot_bytes()](cudaStream_t stream) {
    return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream),
                 "copy a state");
  }};
}

}  // namespace rondo::cuda
