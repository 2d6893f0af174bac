#include "tests/support/gpu_workload.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/reference/reference.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using cuda::Check;

constexpr int64_t kPatternTokens = 61;

// Repeats the first `filled` bytes to the end.
absl::Status Repeat(void* data, int64_t filled, int64_t size) {
  for (; filled < size; filled *= 2) {
    ABSL_RETURN_IF_ERROR(Check(cudaMemcpy(static_cast<std::byte*>(data) + filled, data,
                                          std::min(filled, size - filled), cudaMemcpyDefault),
                               "fill a buffer"));
  }
  return absl::OkStatus();
}

template <typename T>
std::vector<T> Last(const std::vector<T>& values, size_t count) {
  return {values.end() - static_cast<ptrdiff_t>(count), values.end()};
}

Operator LastHeadOf(const Operator& op) {
  Operator head = op;
  if (op.spec.family == Family::kDiagonal) return head;
  head.spec.key_heads = head.spec.value_heads = 1;
  for (const ParameterTensor& tensor : ParameterTensors(head.spec)) {
    head.parameters.*tensor.values = Last(op.parameters.*tensor.values, NumElements(tensor.shape));
  }
  return head;
}

// The records of the last head for `count` tokens of the repeated pattern, from `first` on.
std::vector<std::byte> LastHeadRecords(const OperatorSpec& spec, const OperatorSpec& head,
                                       const Tokens& pattern, int64_t first, int64_t count) {
  const std::vector<InputTensor> from = InputTensors(spec);
  const std::vector<InputTensor> to = InputTensors(head);
  const int64_t record_bytes = InputBytesPerToken(head);
  std::vector<std::byte> records(count * record_bytes);
  for (int64_t token = 0; token < count; ++token) {
    for (size_t i = 0; i < to.size(); ++i) {
      const int64_t bytes = NumElements(to[i].shape) * SizeOf(spec.dtype);
      const int64_t end = from[i].offset + NumElements(from[i].shape) * SizeOf(spec.dtype);
      std::memcpy(&records[token * record_bytes + to[i].offset],
                  pattern.record((first + token) % kPatternTokens) + end - bytes, bytes);
    }
  }
  return records;
}

absl::Status Compare(std::string_view what, std::span<const double> got,
                     std::span<const double> expected, int64_t rows, double limit) {
  const std::optional<std::string> mismatch = FindMismatch(got, expected, rows, limit);
  return mismatch ? absl::DataLossError(absl::StrCat("wrong ", what, ": ", *mismatch))
                  : absl::OkStatus();
}

}  // namespace

GpuWorkload::GpuWorkload(Options options)
    : options_(std::move(options)),
      phase_(PhaseOf(options_.lengths.front())),
      tokens_(std::reduce(options_.lengths.begin(), options_.lengths.end(), int64_t{0})),
      pattern_(options_.op.spec, std::min(kPatternTokens, tokens_ * options_.copies), 1),
      initial_(RandomState(options_.op.spec, 2)),
      planner_({.programs = {options_.op}}) {
  initial_.resize(NumElements(StateShape(options_.op.spec)));  // Any carry starts as zeros.
}

absl::StatusOr<GpuWorkload> GpuWorkload::Make(Options options) {
  GpuWorkload workload(std::move(options));
  ABSL_RETURN_IF_ERROR(workload.Fill());
  return workload;
}

absl::Status GpuWorkload::Fill() {
  const OperatorSpec& spec = options_.op.spec;
  cudaDeviceProp properties;
  ABSL_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, 0), "use GPU 0"));
  gpu_ = cuda::GpuOf(properties);
  ABSL_ASSIGN_OR_RETURN(parameters_,
                        cuda::Upload<float>(PackParameters(options_.op), "parameters"));
  view_ = ViewOf(spec, parameters_.get());
  if (view_.slot.pitch != view_.slot.columns) return absl::UnimplementedError("padded rows");
  if (spec.mimo_rank > 0 && spec.key_heads > 1) return absl::UnimplementedError("keys by rank");

  const auto pool_bytes = static_cast<int64_t>(SlotOf(options_.copies, 0));
  const int64_t input_bytes = options_.copies * tokens_ * view_.record.input_bytes;
  const int64_t output_bytes = options_.copies * tokens_ * view_.record.output_bytes;
  ABSL_ASSIGN_OR_RETURN(pool_, cuda::AllocateDevice<float>(
                                   (pool_bytes + cuda::kWorkspaceBytes) / sizeof(float), "state"));
  ABSL_ASSIGN_OR_RETURN(input_, cuda::AllocateDevice<std::byte>(input_bytes, "inputs"));
  ABSL_ASSIGN_OR_RETURN(output_, cuda::AllocateDevice<std::byte>(output_bytes, "outputs"));

  const auto upload = [](void* to, std::span<const std::byte> from) {
    return Check(cudaMemcpy(to, from.data(), from.size(), cudaMemcpyDefault), "fill a buffer");
  };
  ABSL_RETURN_IF_ERROR(Check(cudaMemset(pool_.get(), 0, SlotBytes(spec)), "clear a slot"));
  ABSL_RETURN_IF_ERROR(upload(pool_.get(), std::as_bytes(std::span(initial_))));
  ABSL_RETURN_IF_ERROR(Repeat(pool_.get(), SlotBytes(spec), pool_bytes));
  ABSL_RETURN_IF_ERROR(upload(input_.get(), pattern_.records()));
  ABSL_RETURN_IF_ERROR(Repeat(input_.get(), std::ssize(pattern_.records()), input_bytes));
  ABSL_RETURN_IF_ERROR(Check(cudaMemset(output_.get(), 0xff, output_bytes), "poison the outputs"));
  for (int copy = 0; copy < options_.copies; ++copy) {
    for (size_t i = 0; i < options_.lengths.size(); ++i)
      planner_.PlanImport(0, {.slot = SlotOf(copy, i)});
  }
  return Check(cudaDeviceSynchronize(), "fill the buffers");
}

Slot GpuWorkload::SlotOf(int copy, size_t session) const {
  return Slot(static_cast<int64_t>(copy * options_.lengths.size() + session) *
              SlotBytes(options_.op.spec));
}

absl::StatusOr<GpuWorkload::Step> GpuWorkload::PlanStep(int copy) {
  std::vector<TokenRun> runs;
  runs.reserve(options_.lengths.size());
  for (const int length : options_.lengths) {
    const Slot slot = SlotOf(copy, runs.size());
    runs.push_back({.read_slot = slot,
                    .write_slot = slot,
                    .num_tokens = length,
                    .phase = phase_,
                    .draft = options_.draft});
  }
  Step step = {.plan = cuda::BatchPlan(view_.spec, gpu_, phase_, planner_.PlanRuns(0, runs))};
  ABSL_ASSIGN_OR_RETURN(step.segments, cuda::Upload(step.plan.segments(), "segments"));
  step.memory = {.segments = step.segments.get(),
                 .pool = pool_.get(),
                 .input = input_.get() + copy * tokens_ * view_.record.input_bytes,
                 .output = output_.get() + copy * tokens_ * view_.record.output_bytes,
                 .workspace = SlotOf(options_.copies, 0)};
  if (options_.spans) step.plan.ForceSpans(*options_.spans);
  return step;
}

absl::Status GpuWorkload::Launch(const Step& step, cudaStream_t stream) const {
  return Check(step.plan.Launch(view_, step.memory, stream), "launch a kernel");
}

absl::Status GpuWorkload::Verify(int steps) {
  const OperatorSpec& spec = options_.op.spec;
  const Operator head = LastHeadOf(options_.op);
  const int64_t count = options_.lengths.back();
  const int64_t first = options_.copies * tokens_ - count;
  const std::vector<std::byte> records = LastHeadRecords(spec, head.spec, pattern_, first, count);
  const int64_t matrix_floats = NumElements(StateShape(head.spec));
  std::vector<double> state = Widen(Last(initial_, matrix_floats));
  state.resize(StateFloats(head.spec));
  std::vector<double> expected;
  for (int i = 0; i < steps; ++i) {
    ABSL_ASSIGN_OR_RETURN(const Step step, PlanStep(options_.copies - 1));
    ABSL_RETURN_IF_ERROR(Launch(step, nullptr));
    expected = reference::Advance(head, records, state);
    ABSL_RETURN_IF_ERROR(Check(cudaDeviceSynchronize(), "run a kernel"));
  }
  state.resize(matrix_floats);

  const int readouts = spec.readouts();
  const int64_t stride = view_.record.output_bytes / readouts;
  const int64_t head_bytes = OutputBytesPerToken(head.spec) / readouts;
  std::vector<std::byte> output(count * readouts * head_bytes);
  ABSL_RETURN_IF_ERROR(Check(cudaMemcpy2D(output.data(), head_bytes,
                                          &output_[(first * readouts + 1) * stride - head_bytes],
                                          stride, head_bytes, count * readouts, cudaMemcpyDefault),
                             "read the outputs"));

  // A prefill of no tokens flushes the journal.
  const Slot slot = SlotOf(options_.copies - 1, options_.lengths.size() - 1);
  const Segment flush =
      planner_.PlanRun(0, {.read_slot = slot, .write_slot = slot, .phase = Phase::kPrefill});
  ABSL_ASSIGN_OR_RETURN(const auto segments, cuda::Upload<Segment>({&flush, 1}, "segments"));
  ABSL_RETURN_IF_ERROR(
      Check(cuda::LaunchRecurrent(
                {.op = view_, .segments = segments.get(), .num_segments = 1, .pool = pool_.get()},
                nullptr),
            "flush the state"));
  std::vector<float> final_state(state.size());
  ABSL_RETURN_IF_ERROR(Check(
      cudaMemcpy(final_state.data(), StateIn(pool_.get(), slot) + initial_.size() - state.size(),
                 state.size() * sizeof(float), cudaMemcpyDefault),
      "read the state"));

  const Tolerance tolerance = phase_ == Phase::kPrefill && HasChunkScan(spec, gpu_)
                                  ? kTensorCoreTolerance
                                  : RecurrentTolerance(spec.dtype);
  ABSL_RETURN_IF_ERROR(
      Compare("output", Widen(spec.dtype, output), expected, count, tolerance.output));
  return Compare("state", Widen(final_state), state, 1, tolerance.state);
}

}  // namespace rondo::test
