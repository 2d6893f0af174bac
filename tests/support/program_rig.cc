#include "tests/support/program_rig.h"

#include <algorithm>
#include <stdexcept>
#include <thread>
#include <utility>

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

ProgramRig::ProgramRig(Device device, Program program, const Options& options)
    : program_(std::move(program)),
      layout_(program_),
      pages_(layout_, options.slots * layout_.slot_bytes(), options.slots * options.slot_pages,
             options.slots),
      stale_(options.stale) {
  const int64_t token_bytes = InputBytesPerToken(program_) +
                              std::max(OutputSizeOf(program_, Readout::kOutput).per_token,
                                       OutputSizeOf(program_, Readout::kScoredTokens).per_token);
  const int64_t batch_bytes =
      options.batch_tokens * token_bytes +
      options.slots * OutputSizeOf(program_, Readout::kLastLogits).per_append;
  const int64_t lane_bytes =
      RoundUp(batch_bytes, kStagingAlignment) + 2 * kStagingAlignment * options.slots;
  backend_ = MakeBackend(device,
                         {.programs = {program_},
                          .pool_bytes = options.slots * (layout_.slot_bytes() +
                                                         options.slot_pages * layout_.page_bytes()),
                          .staging_bytes = kLanes * lane_bytes,
                          .lanes = kLanes,
                          .max_batch_runs = options.slots,
                          .max_batch_bytes = batch_bytes,
                          .max_batch_tokens = options.batch_tokens,
                          .write_back_period = options.write_back_period})
                 .value();
}

Slot ProgramRig::SlotAt(int number) const {
  return number == kZeros ? kNoSlot : Slot{number * layout_.slot_bytes()};
}

void ProgramRig::Start(int lane, const std::vector<Run>& runs, std::optional<int> after_lane) {
  while (after_lane && !backend_->NearsEnd(*after_lane)) std::this_thread::yield();
  const size_t lane_bytes = backend_->staging().size() / kLanes;
  std::span<std::byte> free = backend_->staging().subspan(lane * lane_bytes, lane_bytes);
  const auto take = [&](size_t bytes) {
    if (bytes > free.size()) throw std::length_error("the batch exceeds Options::batch_tokens");
    const std::span<std::byte> taken = free.first(bytes);
    free = free.subspan(RoundUp(bytes, kStagingAlignment));
    return taken;
  };

  BatchJob job{.after_lane = after_lane};
  RigPages::Preparation preparation;
  outputs_[lane].clear();
  checkpoints_[lane].clear();
  for (const Run& run : runs) {
    const int64_t given = std::ssize(run.input) / InputBytesPerToken(program_);
    const int64_t tokens = given + run.head_guesses;
    const bool draws = run.draws.count > 0;
    const size_t scored_bytes = run.draws.count * sizeof(ScoredToken);
    const std::span input = take(run.input.size());
    const std::span output =
        outputs_[lane].emplace_back(take(draws ? scored_bytes + run.head_guesses * sizeof(int32_t)
                                               : OutputSizeOf(program_, run.readout).For(tokens)));
    std::ranges::copy(run.input, input.begin());
    std::ranges::fill(output, std::byte{0xff});  // NaN, so that an unwritten output shows.
    const bool only_draws = run.to == kZeros;
    const int64_t position = only_draws
                                 ? pages_.length(run.from) - run.rewind
                                 : pages_.Extend(run.from, run.to, run.rewind, tokens, preparation);
    std::vector<rondo::Checkpoint>& checkpoints = checkpoints_[lane].emplace_back();
    for (const Checkpoint& checkpoint : run.checkpoints) {
      checkpoints.push_back({checkpoint.tokens, SlotAt(checkpoint.to)});
      pages_.Share(run.to, checkpoint.to, position + checkpoint.tokens);
    }
    job.runs.push_back({.read_slot = SlotAt(run.from),
                        .write_slot = SlotAt(run.to),
                        .num_tokens = static_cast<int32_t>(tokens),
                        .phase = run.phase,
                        .input = input.data(),
                        .output = output.data(),
                        .readout = draws ? Readout::kNone : run.readout,
                        .state_only = run.state_only,
                        .draft = run.draft,
                        .rewind = run.rewind,
                        .position = position,
                        .pages = pages_.pages(only_draws ? run.from : run.to),
                        .checkpoints = checkpoints,
                        .draws = run.draws,
                        .head_guesses = run.head_guesses});
    if (!draws) continue;
    TokenRun& step = job.runs.back();
    step.draws.output = reinterpret_cast<ScoredToken*>(output.data());
    step.guesses = reinterpret_cast<int32_t*>(output.data() + scored_bytes);
    if (after_lane) {
      step.drawn = reinterpret_cast<ScoredToken*>(outputs_[*after_lane][run.follows].data());
    } else if (run.phase == Phase::kDecode) {
      step.ids = {reinterpret_cast<const int32_t*>(std::exchange(step.input, nullptr)),
                  static_cast<size_t>(given)};
    }
  }
  FillWithStale(lane, preparation.taken);
  job.copies = std::move(preparation.copies);
  backend_->Start(lane, std::move(job));
}

std::vector<Bytes> ProgramRig::Finish(int lane) {
  Wait(lane);
  std::vector<Bytes> outputs;
  for (const std::span output : outputs_[lane]) outputs.emplace_back(output.begin(), output.end());
  return outputs;
}

std::vector<Bytes> ProgramRig::Advance(const std::vector<Run>& runs) {
  Start(0, runs);
  return Finish(0);
}

StateTransfer ProgramRig::TransferOf(int slot, std::span<float> state) const {
  return {.slot = SlotAt(slot),
          .state = std::as_writable_bytes(state).data(),
          .position = pages_.length(slot)};
}

std::vector<PageTransfer> ProgramRig::PageTransfersOf(int slot, Bytes& pages) const {
  pages.assign(pages_.pages(slot).size() * layout_.page_bytes(), stale_);
  std::vector<PageTransfer> transfers;
  for (const Page page : pages_.pages(slot)) {
    transfers.push_back({page, &pages[transfers.size() * layout_.page_bytes()]});
  }
  return transfers;
}

void ProgramRig::FillWithStale(int lane, std::span<const Page> pages) {
  if (pages.empty()) return;
  Bytes stale(layout_.page_bytes(), stale_);
  ImportJob job;
  for (const Page page : pages) job.pages.push_back({page, stale.data()});
  Do(std::move(job), lane);
}

void ProgramRig::Import(int slot, std::span<const float> state, int draft_tokens) {
  const std::span tokens = state.subspan(layout_.CanonicalBytes(draft_tokens) / sizeof(float));
  RigPages::Preparation overwritten;
  pages_.Extend(kZeros, slot, 0, tokens.empty() ? 0 : std::ssize(tokens) / pages_.token_floats(),
                overwritten);

  std::vector<float> copy(state.begin(), state.end());
  StateTransfer transfer = TransferOf(slot, copy);
  transfer.draft_tokens = draft_tokens;
  Bytes pages;
  ImportJob job = {.states = {transfer}, .pages = PageTransfersOf(slot, pages)};
  pages_.Pack(tokens, pages);
  Do(std::move(job));
}

std::vector<float> ProgramRig::Export(int slot, int rewind, int draft_tokens) {
  const size_t slot_floats = layout_.CanonicalBytes(draft_tokens) / sizeof(float);
  std::vector<float> state(slot_floats + (pages_.length(slot) - rewind) * pages_.token_floats());
  StateTransfer transfer = TransferOf(slot, state);
  transfer.rewind = rewind;
  transfer.position -= rewind;
  transfer.draft_tokens = draft_tokens;
  Bytes pages;
  Do(ExportJob{.states = {transfer}, .pages = PageTransfersOf(slot, pages)});
  pages_.Unpack(pages, std::span(state).subspan(slot_floats));
  return state;
}

void ProgramRig::Fork(int from, int to, int rewind, int lane) {
  RigPages::Preparation preparation;
  pages_.Extend(from, to, rewind, 0, preparation);
  Do(ForkJob{.from = SlotAt(from),
             .to = SlotAt(to),
             .rewind = rewind,
             .copies = std::move(preparation.copies)},
     lane);
}

std::vector<std::vector<float>> ProgramRig::ExportFirst(int slots) {
  std::vector states(slots, std::vector<float>(StateBytes(program_) / sizeof(float)));
  ExportJob job;
  for (int slot = 0; slot < slots; ++slot) job.states.push_back(TransferOf(slot, states[slot]));
  Do(std::move(job));
  return states;
}

void ProgramRig::ImportFirst(std::vector<std::vector<float>> states) {
  ImportJob job;
  for (int slot = 0; slot < std::ssize(states); ++slot)
    job.states.push_back(TransferOf(slot, states[slot]));
  Do(std::move(job));
}

void ProgramRig::Do(Job job, int lane) {
  backend_->Start(lane, std::move(job));
  Wait(lane);
}

void ProgramRig::Wait(int lane) {
  std::optional<absl::StatusOr<JobTimes>> outcome;
  while (!(outcome = backend_->Poll(lane))) std::this_thread::yield();
  if (!outcome->ok()) throw std::runtime_error(outcome->status().ToString());
}

}  // namespace rondo::test
