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
  Transfer Plan(std::span<const TokenRun> runs, std::span<const Segment> segments) {
    std::vector<Slot> table;
    for (size_t i = 0; i < runs.size(); ++i) {
      for (const auto& [tokens, slot] : runs[i].checkpoints) {
        const Segment& last = segments[runs.size() - 1];
        table.resize(Checkpoints::IndexOf(last.first_token + last.num_tokens) + 1, kNoSlot);
        table[Checkpoints::IndexOf(segments[i].first_token + tokens)] = slot;
      }
    }
    slots_.Clear();
    slots_.Add(table);
    return slots_.Upload();
  }

  // The last plan's.
  Checkpoints checkpoints() const { return {slots_.size() > 0 ? slots_.device() : nullptr}; }

 private:
  Mirror<Slot> slots_;
};

}  // namespace rondo::cuda
