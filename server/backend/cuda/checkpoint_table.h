#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/launch.h"
#include "server/backend/backend.h"
#include "server/backend/cuda/mirror.h"

namespace rondo::cuda {

// Tells the kernels of a network's batch where its prefills leave checkpoints: see Checkpoints.
class CheckpointTable {
 public:
  absl::Status Allocate(int max_batch_tokens) {
    return slots_.Allocate(Checkpoints::IndexOf(max_batch_tokens) + 1, "checkpoints");
  }

  // There is a segment for each run. Returns the copy that updates the device's table.
  Transfer Plan(std::span<const TokenRun> runs, std::span<const Segment> segments, int rows) {
    std::vector<Slot> table(Checkpoints::IndexOf(rows) + 1, kNoSlot);
    has_checkpoints_ = false;
    for (size_t i = 0; i < runs.size(); ++i) {
      for (const auto& [tokens, slot] : runs[i].checkpoints) {
        has_checkpoints_ = true;
        table[Checkpoints::IndexOf(segments[i].first_token + tokens)] = slot;
      }
    }
    slots_.Clear();
    slots_.Add(table);
    return slots_.Upload();
  }

  // For the last plan. It is null if that has no checkpoints, which spares the kernels their
  // look-ups and LaunchSlide its extra blocks.
  Checkpoints checkpoints() const { return has_checkpoints_ ? for_graph() : Checkpoints{}; }
  // Never null, because a CUDA graph keeps its arguments for later batches.
  Checkpoints for_graph() const { return {slots_.device()}; }

 private:
  Mirror<Slot> slots_;
  bool has_checkpoints_ = false;
};

}  // namespace rondo::cuda
