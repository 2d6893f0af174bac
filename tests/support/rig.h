#pragma once

#include <span>
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/program_rig.h"
#include "tests/support/random_operator.h"
#include "tests/support/tolerance.h"

namespace rondo::test {

// A ProgramRig for an operator, which has a reference to be checked against.
class Rig : public ProgramRig {
 public:
  struct Run {
    int from;  // Or kZeros.
    int to;
    Tokens tokens;
    bool draft = false;
    int rewind = 0;
  };

  Rig(Device device, const Operator& op, const Options& options)
      : ProgramRig(device, op, options), op_(op) {}
  Rig(Device device, const Operator& op) : Rig(device, op, Options{}) {}

  const OperatorSpec& spec() const { return op_.spec; }

  void Start(int lane, Phase phase, const std::vector<Run>& runs);
  std::vector<Bytes> Advance(Phase phase, const std::vector<Run>& runs);
  Bytes Decode(int slot, const Tokens& tokens);
  Bytes Prefill(int from, int to, const Tokens& tokens);

  // What the kernel of a phase promises.
  Tolerance ToleranceOf(Phase phase) const;

  // Whether the reference, from `initial` over `tokens`, gives `output` and the state in `slot`.
  testing::AssertionResult MatchesReference(std::span<const float> initial, const Tokens& tokens,
                                            const Bytes& output, int slot, Tolerance tolerance);

 private:
  Operator op_;
};

}  // namespace rondo::test
