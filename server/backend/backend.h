// The interface between the engine and a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/page.h"
#include "kernels/readout.h"
#include "kernels/segment.h"
#include "kernels/slot.h"
#include "server/backend/device_memory.h"
#include "server/backend/draws.h"
#include "server/backend/program.h"
#include "server/backend/state_layout.h"

namespace rondo {

// Everything is allocated from these when the back end is made; no job allocates device memory.
struct BackendOptions {
  std::vector<Program> programs;  // Jobs name them by index, as `model`.
  int64_t pool_bytes = 0;
  int64_t staging_bytes = 0;
  int64_t device_staging_bytes = 0;  // For clients that share device memory, if they may.
  int lanes = 2;
  // A batch has at most this many runs, whose inputs and outputs take at most this many bytes.
  int max_batch_runs = 0;
  int64_t max_batch_bytes = 0;
  // And a network's batch has at most this many tokens.
  int max_batch_tokens = 0;
  // Decode rewrites a state once in this many tokens, at most kJournalSteps. It changes no bits.
  int write_back_period = kJournalSteps;
  // Told of each step in loading a network's WeightBytes.
  std::function<void(int model, int64_t bytes)> on_loaded = [](int, int64_t) {};
};

// Buffers in staging memory start at multiples of this.
inline constexpr int64_t kStagingAlignment = 128;

// Asks a prefill to also store its state after its first `tokens` tokens, for the prefix cache.
struct Checkpoint {
  int32_t tokens;  // A positive multiple of kChunkTokens, and at most the run's length.
  Slot slot;       // Gets the very bits that a run of just those tokens would write.
};

// Consecutive tokens of one session, in staging memory.
struct TokenRun {
  Slot read_slot;      // Or kNoSlot, for zeros. Its state is kept unless it is also the write slot.
  Slot write_slot;     // Its earlier contents never matter.
  int32_t num_tokens;  // With none, the state is copied.
  Phase phase = Phase::kDecode;  // Of the whole append that the run was sliced from.
  const std::byte* input;        // See InputBytesPerToken. Values and ids are within range.
  std::byte* output;             // See OutputSizeOf.
  Readout readout = Readout::kOutput;

  // Unless null, set to true by the end of the job if the output has a value that is not finite.
  bool* not_finite = nullptr;
  bool check_state = false;  // `not_finite` also covers the new state. Only in a prefill.

  // Set in a slice of a network's prefill that has no readout, and that more tokens will follow.
  // The last hidden state that its slot and its checkpoints keep is then undefined: see
  // OnlyStoresState.
  bool state_only = false;

  // A later job may take back any of these tokens. Only in decode, of a program that HasDrafts.
  bool draft = false;
  // Leaves out this many tokens from the end of the draft that last wrote the read slot.
  int32_t rewind = 0;

  int64_t position = 0;  // How many tokens precede the run, after its rewind.

  // The lists from here on stay valid until the job ends, or NearsEnd.

  // For a program with pages: the session's page table, up to at least the page of the run's last
  // token. The run writes only its own tokens' rows.
  std::span<const Page> pages;

  // Only in a prefill of a language model, in order of length.
  std::span<const Checkpoint> checkpoints;

  // The tokens of a generation's step, in place of `input`: the last one drawn, and any that are
  // guessed to follow it.
  std::span<const int32_t> ids;
  // In a batch that runs ahead, in place of `ids`: where the previous batch draws the run's one
  // token. If that is kNoToken, the run leaves its slot as it is, and its own draw means nothing.
  const ScoredToken* drawn = nullptr;
  // A run that only draws has no tokens and no write slot, and leaves its read slot as it is.
  Draws draws;

  // In a draft of a network with an MTP head, and without masks: `ids` has only the first token,
  // and the head guesses the other `num_tokens - 1` before the run starts.
  int32_t head_guesses = 0;
  int32_t* guesses = nullptr;  // Receives the head's guesses. In staging memory.
};

// A copy of a whole page, within the device.
struct PageCopy {
  Page from;
  Page to;
};

// Advances several sessions of one model. A run's results never depend on the others, except in the
// rounding of a network that does not ask for `same_bits`.
//
// An operator's runs share one phase. A network's may mix the two, and its batches run one at a
// time: a second would only read all the weights again.
struct BatchJob {
  int model = 0;
  std::vector<TokenRun> runs;    // Not empty.
  std::vector<PageCopy> copies;  // Made before any run starts.

  // Set in a batch that runs ahead: the lane of the network's previous batch, which NearsEnd. This
  // one waits on the device for that one, may share its slots and pages, and is reported after it.
  // Every run has `drawn`, and no masks. Its lists are read before the previous batch is reported.
  std::optional<int> after_lane;
};

// A slot, and StateLayout::CanonicalBytes(draft_tokens) of host memory. Staging memory is the
// quickest.
struct StateTransfer {
  Slot slot = kNoSlot;
  std::byte* state = nullptr;
  int32_t rewind = 0;  // As in a TokenRun. Only for an export.
  // So many of the draft's tokens, the last that `rewind` leaves, are kept apart from the state.
  // After an import they are a draft again, with the same bits.
  int32_t draft_tokens = 0;
  // The state's length after the rewind, `draft_tokens` included. It says where in their ring a
  // sliding window's tokens lie.
  int64_t position = 0;
};

// A page, and host memory of its size. It is copied as it is, stale rows included.
struct PageTransfer {
  Page page;
  std::byte* host;
};

// Copies states out in canonical form, and leaves the slots and pages as they are.
struct ExportJob {
  int model = 0;
  std::vector<StateTransfer> states;  // At most max_batch_runs.
  std::vector<PageTransfer> pages;    // Any number. Either list may be empty.
};

// Copies states in canonical form into slots and pages, overwriting whatever they held.
struct ImportJob {
  int model = 0;
  std::vector<StateTransfer> states;
  std::vector<PageTransfer> pages;
};

// Copies a state within the device. The copy has no draft, and `from` stays as it is.
struct ForkJob {
  int model = 0;
  Slot from = kNoSlot;
  Slot to = kNoSlot;
  int32_t rewind = 0;            // As in a TokenRun.
  std::vector<PageCopy> copies;  // For the pages that parent and child cannot share.
};

using Job = std::variant<BatchJob, ExportJob, ImportJob, ForkJob>;

struct JobTimes {
  absl::Duration copy;  // To the device and back.
  absl::Duration kernel;
};

// Owns the state pool, the staging memory and the lanes. A lane runs one job at a time; different
// lanes overlap, in no particular order, so runs and jobs in flight must not share a slot or a page
// that one of them writes.
//
// One thread at a time calls Start and Poll. The const members are safe on any thread. The
// destructor waits for jobs in flight.
class Backend {
 public:
  virtual ~Backend() = default;

  // For example "cuda:0 (NVIDIA H100 80GB HBM3)".
  virtual std::string DescribeDevice() const = 0;

  // How much of the device's memory is in use, by any process. Nothing for a CPU.
  virtual std::optional<int64_t> DeviceBytesInUse() const { return std::nullopt; }

  // The kernel that a model's recurrences get in a phase, for example "tensor-core chunk scan".
  virtual std::string DescribeKernel(int model, Phase phase) const = 0;

  // A prefill of this many tokens or more must be one run: the device splits it in time to run the
  // parts in parallel, and slicing it would change that split. Shorter ones may be sliced: see
  // kChunkTokens.
  virtual std::optional<int64_t> ShortestUnsliced(int /*model*/) const { return std::nullopt; }

  // Host memory that the device can reach quickly. The caller divides it up.
  virtual std::span<std::byte> staging() const = 0;

  // Null on a CPU, and without device_staging_bytes.
  virtual DeviceMemory* device_memory() const { return nullptr; }

  // Asks for a call of `wake`, from any thread, whenever a job ends. Returns false if the device
  // has no cheap way to tell: the caller then keeps polling while a lane is busy. Call it before
  // the first job.
  virtual bool WakeOnCompletion(std::function<void()> wake) = 0;

  // Starts a job on an idle lane, without waiting for it. The job's slots and host memory belong
  // to the back end until Poll reports its end.
  virtual void Start(int lane, Job job) = 0;

  // Whether a busy lane has a network's batch of decodes that is about to end, so that it is time
  // to start the next ahead. The back end has then finished reading the lists of its runs. Always
  // false for a device whose steps gain nothing from that.
  virtual bool NearsEnd(int /*lane*/) { return false; }

  // Nothing while the lane's job is running; then its outcome, once, which leaves the lane idle.
  // After an error no slot can be trusted, and the process must end.
  virtual std::optional<absl::StatusOr<JobTimes>> Poll(int lane) = 0;
};

}  // namespace rondo
