#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "gtest/gtest.h"
#include "server/backend/backend.h"
#include "tests/support/random_operator.h"
#include "tests/support/test_main.h"
#include "tests/support/tolerance.h"

namespace rondo::test {

using Bytes = std::vector<std::byte>;

inline void Extend(Bytes& bytes, const Bytes& more) {
  bytes.insert(bytes.end(), more.begin(), more.end());
}

// A real back end with one operator, driven synchronously. Slots go by number. A failure of the
// back end throws, which fails the test.
class Rig {
 public:
  static constexpr int kZeros = -1;

  struct Options {
    int slots = 4;
    int64_t batch_tokens = 512;
    int write_back_period = kJournalSteps;
  };

  struct Run {
    int from;  // Or kZeros.
    int to;
    Tokens tokens;
    bool draft = false;
    int rewind = 0;
  };

  Rig(Device device, Operator op, const Options& options);
  Rig(Device device, Operator op) : Rig(device, std::move(op), Options{}) {}

  const OperatorSpec& spec() const { return op_.spec; }

  // The outputs of each run.
  std::vector<Bytes> Advance(Phase phase, const std::vector<Run>& runs);
  Bytes Decode(int slot, const Tokens& tokens);
  Bytes Prefill(int from, int to, const Tokens& tokens);

  void Import(int slot, std::span<const float> state);
  std::vector<float> Export(int slot, int rewind = 0);

  // Advance in two halves, so that lanes can overlap. A lane has its own staging memory.
  void Start(int lane, Phase phase, const std::vector<Run>& runs);
  std::vector<Bytes> Finish(int lane);

  // What the kernel of a phase promises.
  Tolerance ToleranceOf(Phase phase) const;

  // Whether the reference, from `initial` over `tokens`, gives `output` and the state in `slot`.
  testing::AssertionResult MatchesReference(std::span<const float> initial, const Tokens& tokens,
                                            const Bytes& output, int slot, Tolerance tolerance);

 private:
  static constexpr int kLanes = 2;

  Slot SlotAt(int number) const;
  void Wait(int lane);

  Operator op_;
  std::unique_ptr<Backend> backend_;
  std::vector<TokenRun> started_[kLanes];
};

}  // namespace rondo::test
