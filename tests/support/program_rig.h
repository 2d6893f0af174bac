#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "server/backend/backend.h"
#include "tests/support/rig_pages.h"
#include "tests/support/test_main.h"

namespace rondo::test {

using Bytes = std::vector<std::byte>;

inline void Extend(Bytes& bytes, const Bytes& more) {
  bytes.insert(bytes.end(), more.begin(), more.end());
}

// A real back end with one program, driven synchronously. Slots are numbered from 0, and the rig
// keeps a page table for each. A state is the slot's canonical floats, followed by each token's
// keys and values. A failure of the back end throws, which fails the test.
class ProgramRig {
 public:
  static constexpr int kZeros = -1;  // In place of a slot: the zero state of a new session.

  struct Options {
    int slots = 4;
    int batch_tokens = 512;
    int write_back_period = kJournalSteps;
    int slot_pages = 8;     // Pages in the pool for each slot.
    std::byte stale{0xff};  // Fills a page before it is handed out: by default with NaN.
  };

  // Stores the state after the run's first `tokens` in slot `to`, which shares the run's pages.
  struct Checkpoint {
    int tokens;
    int to;
  };

  struct Run {
    int from;  // Or kZeros.
    int to;
    Phase phase;
    Bytes input;  // Whole tokens.
    Readout readout = Readout::kOutput;
    bool draft = false;
    int rewind = 0;
    // The rig sets `draws.output`, and returns the ScoredTokens in place of the readout. If `to` is
    // kZeros, the run only draws.
    Draws draws;
    // If positive, the input is one token, and the output has the guesses after the ScoredTokens.
    int head_guesses = 0;
    std::vector<Checkpoint> checkpoints;
    bool state_only = false;
    // In a batch that runs ahead: the run of the previous batch that draws its token. The input is
    // then any one token.
    int follows = 0;
  };

  ProgramRig(Device device, Program program, const Options& options);

  // The outputs of each run.
  std::vector<Bytes> Advance(const std::vector<Run>& runs);

  // Advance in two halves, so that lanes can overlap. A lane has its own staging memory.
  // With `after_lane`, the batch runs ahead once that lane's NearsEnd.
  void Start(int lane, const std::vector<Run>& runs, std::optional<int> after_lane = std::nullopt);
  std::vector<Bytes> Finish(int lane);

  // For a run that the back end has left out, since no token could be drawn for it.
  void ForgetLastToken(int slot) {
    RigPages::Preparation none;
    pages_.Extend(slot, slot, /*rewind=*/1, /*tokens=*/0, none);
  }

  void Import(int slot, std::span<const float> state, int draft_tokens = 0);
  std::vector<float> Export(int slot, int rewind = 0, int draft_tokens = 0);
  void Fork(int from, int to, int rewind = 0, int lane = 0);

  // The first `slots` in one job each way, without their pages.
  std::vector<std::vector<float>> ExportFirst(int slots);
  void ImportFirst(std::vector<std::vector<float>> states);

 protected:
  const Backend& backend() const { return *backend_; }

 private:
  static constexpr int kLanes = 2;

  Slot SlotAt(int number) const;
  StateTransfer TransferOf(int slot, std::span<float> state) const;
  std::vector<PageTransfer> PageTransfersOf(int slot, Bytes& pages) const;
  void FillWithStale(int lane, std::span<const Page> pages);
  void Wait(int lane);
  void Do(Job job, int lane = 0);

  Program program_;
  StateLayout layout_;
  RigPages pages_;
  std::byte stale_;
  std::unique_ptr<Backend> backend_;
  std::vector<std::span<std::byte>> outputs_[kLanes];
  std::vector<std::vector<rondo::Checkpoint>> checkpoints_[kLanes];
};

}  // namespace rondo::test
