#include "server/backend/cuda/lane.h"

#include <algorithm>

#include "absl/status/status_macros.h"

namespace rondo::cuda {
namespace {

// Decode's copies are many and small, so a kernel makes them. Prefill's are left to the copy
// engines, which take no multiprocessor from other lanes.
cudaError_t Copy(Phase phase, std::span<const Transfer> transfers, cudaStream_t stream) {
  if (phase == Phase::kDecode) return LaunchTransfers(transfers, stream);
  for (const auto& [to, from, bytes] : transfers) {
    const cudaError_t error = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

// Between a checkpoint, whose rows may be padded, and a canonical state.
cudaError_t CopyRows(const SlotLayout& layout, void* to, int to_pitch, const void* from,
                     int from_pitch, cudaStream_t stream) {
  const size_t row_bytes = layout.columns * sizeof(float);
  if (to_pitch == from_pitch) {
    return cudaMemcpyAsync(to, from, layout.rows * row_bytes, cudaMemcpyDefault, stream);
  }
  return cudaMemcpy2DAsync(to, to_pitch * sizeof(float), from, from_pitch * sizeof(float),
                           row_bytes, layout.rows, cudaMemcpyDefault, stream);
}

}  // namespace

absl::StatusOr<Lane> Lane::Make(const BackendOptions& options, float* pool, Slot scratch) {
  Lane lane;
  lane.pool_ = pool;
  lane.scratch_ = scratch;
  ABSL_ASSIGN_OR_RETURN(lane.decode_stream_, MakeStream(Priority::kHigh));
  ABSL_ASSIGN_OR_RETURN(lane.bulk_stream_, MakeStream(Priority::kLow));
  for (Event& mark : lane.marks_) {
    ABSL_ASSIGN_OR_RETURN(mark, MakeEvent());
  }
  const int64_t segments = int64_t{options.max_batch_runs} * BatchPlan::kSegmentsPerRun;
  ABSL_ASSIGN_OR_RETURN(lane.host_segments_, AllocatePinned<Segment>(segments, "a lane"));
  ABSL_ASSIGN_OR_RETURN(lane.transfers_,
                        AllocatePinned<Transfer>(2 * options.max_batch_runs + 1, "a lane"));
  ABSL_ASSIGN_OR_RETURN(lane.segments_, AllocateDevice<Segment>(segments, "a lane"));
  ABSL_ASSIGN_OR_RETURN(lane.tokens_,
                        AllocateDevice<std::byte>(options.max_batch_bytes, "a lane's batch"));
  return lane;
}

template <typename Upload, typename Compute, typename Download>
absl::Status Lane::Enqueue(const Stream& stream, Upload upload, Compute compute,
                           Download download) {
  const auto mark = [&](int index) {
    return Check(cudaEventRecord(marks_[index].get(), stream.get()), "record an event");
  };
  ABSL_RETURN_IF_ERROR(mark(0));
  ABSL_RETURN_IF_ERROR(Check(upload(stream.get()), "copy to the GPU"));
  ABSL_RETURN_IF_ERROR(mark(1));
  ABSL_RETURN_IF_ERROR(Check(compute(stream.get()), "launch a kernel"));
  ABSL_RETURN_IF_ERROR(mark(2));
  ABSL_RETURN_IF_ERROR(Check(download(stream.get()), "copy from the GPU"));
  return mark(3);
}

absl::Status Lane::Advance(const OperatorView& op, const BatchJob& job, const BatchPlan& plan) {
  const size_t runs = job.runs.size();
  const std::span uploads(transfers_.get(), runs + 1);
  const std::span downloads(&transfers_[runs + 1], runs);
  std::ranges::copy(plan.segments(), host_segments_.get());
  uploads[runs] = {segments_.get(), host_segments_.get(),
                   static_cast<int64_t>(plan.segments().size_bytes())};

  std::byte* next = tokens_.get();
  for (size_t i = 0; i < runs; ++i) {
    uploads[i] = {next, job.runs[i].input, job.runs[i].num_tokens * op.record.input_bytes};
    next += uploads[i].bytes;
  }
  const BatchPlan::Memory memory = {.segments = segments_.get(),
                                    .pool = pool_,
                                    .input = tokens_.get(),
                                    .output = next,
                                    .workspace = scratch_};
  for (size_t i = 0; i < runs; ++i) {
    downloads[i] = {job.runs[i].output, next, job.runs[i].num_tokens * op.record.output_bytes};
    next += downloads[i].bytes;
  }
  return Enqueue(
      job.phase == Phase::kDecode ? decode_stream_ : bulk_stream_,
      [&](cudaStream_t stream) { return Copy(job.phase, uploads, stream); },
      [&](cudaStream_t stream) { return plan.Launch(op, memory, stream); },
      [&](cudaStream_t stream) { return Copy(job.phase, downloads, stream); });
}

absl::Status Lane::Export(const OperatorView& op, const Segment& settle, std::byte* state) {
  host_segments_[0] = settle;
  return Enqueue(
      bulk_stream_,
      [&](cudaStream_t stream) {
        return cudaMemcpyAsync(segments_.get(), host_segments_.get(), sizeof(Segment),
                               cudaMemcpyHostToDevice, stream);
      },
      [&](cudaStream_t stream) {
        return LaunchRecurrent(
            {.op = op, .segments = segments_.get(), .num_segments = 1, .pool = pool_}, stream);
      },
      [&](cudaStream_t stream) {
        return CopyRows(op.slot, state, op.slot.columns, StateIn(pool_, scratch_), op.slot.pitch,
                        stream);
      });
}

absl::Status Lane::Import(const OperatorView& op, Slot slot, const std::byte* state) {
  float* checkpoint = StateIn(pool_, slot);
  const auto nothing = [](cudaStream_t /*stream*/) { return cudaSuccess; };
  const auto upload = [&](cudaStream_t stream) {
    if (op.slot.pitch != op.slot.columns) {
      const cudaError_t error =
          cudaMemsetAsync(checkpoint, 0, op.slot.rows * op.slot.pitch * sizeof(float), stream);
      if (error != cudaSuccess) return error;
    }
    return CopyRows(op.slot, checkpoint, op.slot.pitch, state, op.slot.columns, stream);
  };
  return Enqueue(bulk_stream_, upload, nothing, nothing);
}

std::optional<absl::StatusOr<JobTimes>> Lane::Poll() const {
  const cudaError_t progress = cudaEventQuery(marks_.back().get());
  if (progress == cudaErrorNotReady) return std::nullopt;
  if (progress != cudaSuccess) return Check(progress, "finish a job");

  std::array<absl::Duration, 3> steps;
  for (size_t i = 0; i < steps.size(); ++i) {
    float milliseconds = 0;
    const cudaError_t error =
        cudaEventElapsedTime(&milliseconds, marks_[i].get(), marks_[i + 1].get());
    if (error != cudaSuccess) return Check(error, "time a job");
    steps[i] = absl::Milliseconds(milliseconds);
  }
  return JobTimes{.copy = steps[0] + steps[2], .kernel = steps[1]};
}

}  // namespace rondo::cuda
