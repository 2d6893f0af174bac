// A decode block loads nothing while it computes, and too few fit on a multiprocessor to cover for
// each other. So each block prefetches the state of one that is yet to start.
#pragma once

#include "kernels/cuda/launch.h"

namespace rondo::cuda {

// How far ahead in the grid that block is. The host works it out, so that no block has to divide.
struct LookAhead {
  // One of the blocks into which a segment's state is divided.
  struct Block {
    Segment segment;  // Past the end of the grid, it reads kNoSlot.
    unsigned part;
  };

  // Blocks start in the order of their segments, each of which has `parts`.
  static LookAhead For(const Gpu& gpu, unsigned parts) {
    const unsigned blocks = 2 * gpu.multiprocessors;
    return {.parts = parts, .segments_ahead = blocks / parts, .parts_ahead = blocks % parts};
  }

  __device__ Block From(const Batch& batch, unsigned segment, unsigned part) const {
    part += parts_ahead;
    segment += segments_ahead + (part >= parts ? 1 : 0);
    if (segment >= batch.num_segments) return {.segment = {.read_slot = kNoSlot}};
    return {batch.SegmentAt(segment), part >= parts ? part - parts : part};
  }

  unsigned parts;
  unsigned segments_ahead;
  unsigned parts_ahead;
};

}  // namespace rondo::cuda
