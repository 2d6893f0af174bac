#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/network/guess.h"
#include "kernels/mtp.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/fusion.h"
#include "server/backend/cuda/mirror.h"
#include "server/backend/cuda/page_tables.h"
#include "server/backend/cuda/stages.h"

namespace rondo::cuda {

// Makes the `head_guesses` of a batch's runs, and puts them among its ids. The host takes no part:
// each pass of the MTP head finds the last one's guess on the device.
class Guesser {
 public:
  static constexpr int kUploads = 2;  // The most that Plan returns.

  // Device addresses, which stay the same for every batch.
  struct Sources {
    const std::byte* embedding;
    float* kept_outputs;  // As for KeptOutput.
    int32_t* ids;         // Of the batch's tokens.
    int64_t page_offset;  // Of the head's keys and values.
  };

  Guesser(const MtpHead& head, const Sources& sources, const Gpu& gpu);

  // The device memory that it needs besides the weights.
  static int64_t BufferBytes(const MtpHead& head, const BackendOptions& options);
  absl::Status Load(const BackendOptions& options, Weights& weights,
                    const Weights::Progress& progress);

  // Takes a batch's runs, a segment for each, and their tables. Returns the copies that must
  // precede what it enqueues.
  std::vector<Transfer> Plan(std::span<const TokenRun> runs, std::span<const Segment> segments,
                             const PageTables& tables);

  // How many runs of the planned batch have guesses.
  int rows() const { return runs_.size(); }

  // Call it before the model's stages, with the `pass` of a decode of rows() tokens.
  absl::Status Enqueue(Pass pass) const;

 private:
  const MtpHead& head_;
  const Sources sources_;
  BoundLayout layout_;
  Fusion fusion_;
  std::vector<BoundStage> stages_;
  DeviceArray<std::byte> activations_;

  // The batch in flight.
  int passes_ = 0;
  Mirror<GuessedRun> runs_;
  Mirror<TokenPlace> places_;  // [passes_, runs_.size()].
};

}  // namespace rondo::cuda
