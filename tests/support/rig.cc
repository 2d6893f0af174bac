#include "tests/support/rig.h"

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "kernels/reference/reference.h"
#include "kernels/round_up.h"
#include "server/backend/cpu/cpu_backend.h"
#include "server/backend/cuda/cuda_backend.h"

namespace rondo::test {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend([[maybe_unused]] Device device,
                                                     const BackendOptions& options) {
#ifdef RONDO_WITH_CUDA
  if (device == Device::kCuda) return MakeCudaBackend(0, options);
#endif
  return MakeCpuBackend(options);
}

}  // namespace

Rig::Rig(Device device, Operator op, const Options& options) : op_(std::move(op)) {
  const int64_t batch_bytes =
      options.batch_tokens * (InputBytesPerToken(spec()) + OutputBytesPerToken(spec()));
  const int64_t lane_bytes =
      RoundUp(batch_bytes + options.slots * kStagingAlignment, kStagingAlignment);
  backend_ = MakeBackend(device, {.programs = {op_},
                                  .pool_bytes = options.slots * SlotBytes(spec()),
                                  .staging_bytes = kLanes * lane_bytes,
                                  .lanes = kLanes,
                                  .max_batch_runs = options.slots,
                                  .max_batch_bytes = batch_bytes,
                                  .write_back_period = options.write_back_period})
                 .value();
}

Slot Rig::SlotAt(int number) const {
  return number == kZeros ? kNoSlot : Slot{number * SlotBytes(spec())};
}

void Rig::Start(int lane, Phase phase, const std::vector<Run>& runs) {
  const size_t lane_bytes = backend_->staging().size() / kLanes;
  std::span<std::byte> free = backend_->staging().subspan(lane * lane_bytes, lane_bytes);
  const auto take = [&](size_t bytes) {
    if (bytes > free.size()) throw std::length_error("the batch exceeds Options::batch_tokens");
    const std::span<std::byte> taken = free.first(bytes);
    free = free.subspan(RoundUp(bytes, kStagingAlignment));
    return taken;
  };

  started_[lane].clear();
  for (const Run& run : runs) {
    const std::span input = take(run.tokens.records().size());
    const std::span output = take(run.tokens.count() * OutputBytesPerToken(spec()));
    std::ranges::copy(run.tokens.records(), input.begin());
    std::ranges::fill(output, std::byte{0xff});  // NaN, so that an unwritten output shows.
    started_[lane].push_back({.read_slot = SlotAt(run.from),
                              .write_slot = SlotAt(run.to),
                              .num_tokens = static_cast<int32_t>(run.tokens.count()),
                              .phase = phase,
                              .input = input.data(),
                              .output = output.data(),
                              .draft = run.draft,
                              .rewind = run.rewind});
  }
  backend_->Start(lane, BatchJob{.runs = started_[lane]});
}

std::vector<Bytes> Rig::Finish(int lane) {
  Wait(lane);
  std::vector<Bytes> outputs;
  for (const TokenRun& run : started_[lane]) {
    outputs.emplace_back(run.output, run.output + run.num_tokens * OutputBytesPerToken(spec()));
  }
  return outputs;
}

std::vector<Bytes> Rig::Advance(Phase phase, const std::vector<Run>& runs) {
  Start(0, phase, runs);
  return Finish(0);
}

Bytes Rig::Decode(int slot, const Tokens& tokens) {
  return Advance(Phase::kDecode, {{slot, slot, tokens}})[0];
}

Bytes Rig::Prefill(int from, int to, const Tokens& tokens) {
  return Advance(Phase::kPrefill, {{from, to, tokens}})[0];
}

void Rig::Import(int slot, std::span<const float> state) {
  std::vector<float> copy(state.begin(), state.end());
  backend_->Start(0, ImportJob{.states = {{.slot = SlotAt(slot),
                                           .state = reinterpret_cast<std::byte*>(copy.data())}}});
  Wait(0);
}

std::vector<float> Rig::Export(int slot, int rewind) {
  std::vector<float> state(NumElements(StateShape(spec())));
  backend_->Start(0, ExportJob{.states = {{.slot = SlotAt(slot),
                                           .state = std::as_writable_bytes(std::span(state)).data(),
                                           .rewind = rewind}}});
  Wait(0);
  return state;
}

Tolerance Rig::ToleranceOf(Phase phase) const {
  const bool tensor_cores = backend_->DescribeKernel(0, phase).starts_with("tensor-core");
  return tensor_cores ? kTensorCoreTolerance : RecurrentTolerance(spec().dtype);
}

testing::AssertionResult Rig::MatchesReference(std::span<const float> initial, const Tokens& tokens,
                                               const Bytes& output, int slot, Tolerance tolerance) {
  std::vector<double> state = Widen(initial);
  state.resize(NumElements(StateShape(spec())));
  const std::vector<double> expected = reference::Advance(op_, tokens.records(), state);
  if (const auto mismatch =
          FindMismatch(Widen(spec().dtype, output), expected, tokens.count(), tolerance.output)) {
    return testing::AssertionFailure() << Describe(spec()) << ", output: " << *mismatch;
  }
  if (const auto mismatch = FindMismatch(Widen(Export(slot)), state,
                                         std::max(spec().value_heads, 1), tolerance.state)) {
    return testing::AssertionFailure() << Describe(spec()) << ", state: " << *mismatch;
  }
  return testing::AssertionSuccess();
}

void Rig::Wait(int lane) {
  std::optional<absl::StatusOr<JobTimes>> outcome;
  while (!(outcome = backend_->Poll(lane))) std::this_thread::yield();
  if (!outcome->ok()) throw std::runtime_error(outcome->status().ToString());
}

}  // namespace rondo::test
