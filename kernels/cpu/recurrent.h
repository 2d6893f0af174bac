// Every family on the CPU, token by token. Decode and prefill are the same code and give the same
// bits.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/operator_view.h"
#include "kernels/segment.h"

namespace rondo::cpu {

// A segment divides into this many independent parts (heads, or bands of channels).
int NumParts(const OperatorSpec& spec);

struct PartArguments {
  const OperatorView& op;
  const Segment& segment;  // first_token is ignored: `input` and `output` point to that token.
  int part;
  float* pool;
  const std::byte* input;
  std::byte* output;
};

// Different parts may run on different threads at once, each with its own `scratch`.
void AdvancePart(const PartArguments& arguments, std::vector<float>& scratch);

// Loads a part's state, runs a segment's tokens on it, and stores what `segment.persist` asks for.
template <typename Part>
void RunSegment(const Segment& segment, Part&& part) {
  part.Load();
  if (segment.persist == Persist::kStateThenEntries) part.Store();
  for (int token = 0; token < segment.num_tokens; ++token) {
    part.Consume(token);
    if (segment.persist != Persist::kState) part.Record(segment.journal_length + token);
  }
  if (segment.persist == Persist::kState) part.Store();
}

}  // namespace rondo::cpu
