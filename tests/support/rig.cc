#include "tests/support/rig.h"

#include <algorithm>

#include "kernels/reference/reference.h"

namespace rondo::test {

void Rig::Start(int lane, Phase phase, const std::vector<Run>& runs) {
  std::vector<ProgramRig::Run> plain;
  plain.reserve(runs.size());
  for (const auto& [from, to, tokens, draft, rewind] : runs) {
    plain.push_back({.from = from,
                     .to = to,
                     .phase = phase,
                     .input = Bytes(tokens.records().begin(), tokens.records().end()),
                     .draft = draft,
                     .rewind = rewind});
  }
  ProgramRig::Start(lane, plain);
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

Tolerance Rig::ToleranceOf(Phase phase) const {
  const bool tensor_cores = backend().DescribeKernel(0, phase).starts_with("tensor-core");
  return tensor_cores ? kTensorCoreTolerance : RecurrentTolerance(spec().dtype);
}

testing::AssertionResult Rig::MatchesReference(std::span<const float> initial, const Tokens& tokens,
                                               const Bytes& output, int slot, Tolerance tolerance) {
  std::vector<double> state = Widen(initial);
  state.resize(StateFloats(spec()));
  const std::vector<double> expected = reference::Advance(op_, tokens.records(), state);
  if (const auto mismatch =
          FindMismatch(Widen(spec().dtype, output), expected, tokens.count(), tolerance.output)) {
    return testing::AssertionFailure() << Describe(spec()) << ", output: " << *mismatch;
  }
  const std::vector<double> got = Widen(Export(slot));
  const int64_t size = NumElements(StateShape(spec()));
  if (const auto mismatch = FindMismatch(std::span(got).first(size), std::span(state).first(size),
                                         std::max(spec().value_heads, 1), tolerance.state)) {
    return testing::AssertionFailure() << Describe(spec()) << ", state: " << *mismatch;
  }
  if (const auto mismatch = FindMismatch(std::span(got).subspan(size),
                                         std::span(state).subspan(size), 1, tolerance.state)) {
    return testing::AssertionFailure() << Describe(spec()) << ", carry: " << *mismatch;
  }
  return testing::AssertionSuccess();
}

}  // namespace rondo::test
