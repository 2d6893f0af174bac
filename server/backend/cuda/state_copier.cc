#include "server/backend/cuda/state_copier.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/ring.h"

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

std::byte* PageIn(float* pool, Page page) {
  return reinterpret_cast<std::byte*>(pool) + static_cast<int64_t>(page);
}

absl::Status CopyBytes(void* to, const void* from, int64_t bytes, cudaStream_t stream) {
  return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy a page");
}

bool NeedsManyCalls(const StateLayout& layout, size_t states, size_t pages) {
  const size_t of_ring = layout.ring().empty() ? 0 : 2 * layout.kv_caches().size();
  return states * (layout.recurrences().size() + layout.windows().size() + of_ring) + pages >
         Work::kMaxInlineCalls;
}

int64_t BytesOf(const RingTokens& tokens) {
  return tokens.tokens * tokens.token_floats() * SizeOf(DType::kFp32);
}

}  // namespace

absl::Status CopyPages(float* pool, int64_t page_bytes, std::span<const PageCopy> copies,
                       cudaStream_t stream) {
  for (const auto& [from, to] : copies) {
    ABSL_RETURN_IF_ERROR(CopyBytes(PageIn(pool, to), PageIn(pool, from), page_bytes, stream));
  }
  return absl::OkStatus();
}

absl::Status CopyInPool(float* pool, std::span<const PoolCopy> copies, cudaStream_t stream) {
  for (const auto& [from, to, bytes] : copies) {
    ABSL_RETURN_IF_ERROR(
        CopyBytes(PageIn(pool, Page{to}), PageIn(pool, Page{from}), bytes, stream));
  }
  return absl::OkStatus();
}

absl::Status StateCopier::Allocate(const BackendOptions& options) {
  return flushes_.Allocate(options.max_batch_runs, "a lane");
}

// As many journals as the scratch has room for are flushed at once, so that their copies follow
// without gaps.
Work StateCopier::Export(const BoundLayout& bound, ExportJob job, const JournalPlanner& planner) {
  const size_t group = scratch_bytes_ / bound.slot_bytes();
  std::vector<Segment> flushes;
  for (const StateTransfer& transfer : job.states) {
    const auto place = static_cast<int64_t>(flushes.size() % group) * bound.slot_bytes();
    flushes.push_back(planner.PlanExport(transfer, Slot{static_cast<int64_t>(scratch_) + place}));
  }
  flushes_.Clear();
  flushes_.Add(flushes);

  return {.enqueue_on_worker = NeedsManyCalls(bound.layout, job.states.size(), job.pages.size()),
          .upload =
              [upload = flushes_.Upload()](cudaStream_t stream) {
                return Check(cudaMemcpyAsync(upload.to, upload.from, upload.bytes,
                                             cudaMemcpyDefault, stream),
                             "copy to the GPU");
              },
          .download = [this, &bound, group, states = std::move(job.states),
                       pages = std::move(job.pages),
                       flushes = std::move(flushes)](cudaStream_t stream) -> absl::Status {
            for (size_t first = 0; first < states.size(); first += group) {
              const size_t count = std::min(group, states.size() - first);
              ABSL_RETURN_IF_ERROR(ExportGroup(bound, std::span(states).subspan(first, count),
                                               std::span(flushes).subspan(first, count),
                                               flushes_.device() + first, stream));
            }
            for (const StateTransfer& transfer : states) {
              ABSL_RETURN_IF_ERROR(ExportRing(bound, transfer, stream));
            }
            for (const auto& [page, host] : pages) {
              ABSL_RETURN_IF_ERROR(
                  CopyBytes(host, PageIn(pool_, page), bound.layout.page_bytes(), stream));
            }
            return absl::OkStatus();
          }};
}

absl::Status StateCopier::ExportGroup(const BoundLayout& bound,
                                      std::span<const StateTransfer> states,
                                      std::span<const Segment> flushes, const Segment* on_device,
                                      cudaStream_t stream) const {
  for (size_t i = 0; i < bound.recurrences.size(); ++i) {
    const Batch batch = {.gpu = gpu_,
                         .op = bound.recurrences[i],
                         .segments = on_device,
                         .num_segments = static_cast<int>(states.size()),
                         .pool = pool_ + bound.layout.recurrences()[i].offset};
    ABSL_RETURN_IF_ERROR(Check(LaunchRecurrent(batch, stream), "flush a journal"));
  }
  for (size_t i = 0; i < states.size(); ++i) {
    for (const StateCopy& piece : bound.layout.Copies(states[i].draft_tokens, flushes[i])) {
      const float* slot =
          StateIn(pool_, piece.is_base_state ? flushes[i].write_slot : states[i].slot);
      ABSL_RETURN_IF_ERROR(CopyPiece(piece, states[i].state + piece.in_state * sizeof(float),
                                     piece.columns, slot + piece.in_slot, piece.pitch, stream));
    }
  }
  return absl::OkStatus();
}

Work StateCopier::Import(const BoundLayout& bound, ImportJob job, JournalPlanner& planner) const {
  for (const StateTransfer& transfer : job.states) planner.PlanImport(job.model, transfer);
  return {.enqueue_on_worker = NeedsManyCalls(bound.layout, job.states.size(), job.pages.size()),
          .upload = [this, &bound, states = std::move(job.states),
                     pages = std::move(job.pages)](cudaStream_t stream) -> absl::Status {
            for (const StateTransfer& transfer : states) {
              ABSL_RETURN_IF_ERROR(ImportOne(bound, transfer, stream));
            }
            for (const auto& [page, host] : pages) {
              ABSL_RETURN_IF_ERROR(
                  CopyBytes(PageIn(pool_, page), host, bound.layout.page_bytes(), stream));
            }
            return absl::OkStatus();
          }};
}

absl::Status StateCopier::ImportOne(const BoundLayout& bound, const StateTransfer& transfer,
                                    cudaStream_t stream) const {
  float* slot = StateIn(pool_, transfer.slot);
  // Kernels read a row's padding, and a ring's rows just before the window, so those must be
  // finite.
  const auto is_padded = [](const OperatorView& op) { return op.slot.pitch != op.slot.columns; };
  if (std::ranges::any_of(bound.recurrences, is_padded) || !bound.layout.ring().empty()) {
    ABSL_RETURN_IF_ERROR(
        Check(cudaMemsetAsync(slot, 0, bound.slot_bytes(), stream), "clear a slot"));
  }
  for (const StateCopy& piece : bound.layout.Copies(transfer.draft_tokens, Segment{})) {
    ABSL_RETURN_IF_ERROR(CopyPiece(piece, slot + piece.in_slot, piece.pitch,
                                   transfer.state + piece.in_state * sizeof(float), piece.columns,
                                   stream));
  }
  return ImportRing(bound, transfer, stream);
}

std::vector<RingCopy> StateCopier::RingPieces(const BoundLayout& bound,
                                              const StateTransfer& transfer) const {
  std::vector<RingCopy> pieces;
  for (const auto& [all, in_state] :
       bound.layout.RingCopies(transfer.draft_tokens, transfer.slot, transfer.position)) {
    const int64_t most = scratch_bytes_ / (all.token_floats() * SizeOf(DType::kFp32));
    for (int64_t first = 0; first < all.tokens; first += most) {
      RingTokens& tokens = pieces.emplace_back(all, in_state + first * all.token_floats()).in_slot;
      tokens.first_position += first;
      tokens.tokens = std::min(most, all.tokens - first);
    }
  }
  return pieces;
}

absl::Status StateCopier::ExportRing(const BoundLayout& bound, const StateTransfer& transfer,
                                     cudaStream_t stream) const {
  float* const scratch = StateIn(pool_, scratch_);
  for (const auto& [tokens, in_state] : RingPieces(bound, transfer)) {
    ABSL_RETURN_IF_ERROR(
        Check(LaunchRingExport(tokens, PageIn(pool_, Page{0}), scratch, stream), "copy a window"));
    ABSL_RETURN_IF_ERROR(
        CopyBytes(transfer.state + in_state * sizeof(float), scratch, BytesOf(tokens), stream));
  }
  return absl::OkStatus();
}

absl::Status StateCopier::ImportRing(const BoundLayout& bound, const StateTransfer& transfer,
                                     cudaStream_t stream) const {
  float* const scratch = StateIn(pool_, scratch_);
  for (const auto& [tokens, in_state] : RingPieces(bound, transfer)) {
    ABSL_RETURN_IF_ERROR(
        CopyBytes(scratch, transfer.state + in_state * sizeof(float), BytesOf(tokens), stream));
    ABSL_RETURN_IF_ERROR(
        Check(LaunchRingImport(tokens, scratch, PageIn(pool_, Page{0}), stream), "copy a window"));
  }
  return absl::OkStatus();
}

Work StateCopier::Fork(const BoundLayout& bound, ForkJob job, JournalPlanner& planner) const {
  planner.NoteFork(job);
  return {.compute = [this, &bound, job = std::move(job)](cudaStream_t stream) -> absl::Status {
    ABSL_RETURN_IF_ERROR(
        Check(cudaMemcpyAsync(StateIn(pool_, job.to), StateIn(pool_, job.from), bound.slot_bytes(),
                              cudaMemcpyDeviceToDevice, stream),
              "copy a state"));
    return CopyPages(pool_, bound.layout.page_bytes(), job.copies, stream);
  }};
}

}  // namespace rondo::cuda
