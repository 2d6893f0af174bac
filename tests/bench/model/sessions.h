#pragma once

#include <cstdint>
#include <random>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/backend/backend.h"

namespace rondo::bench {

// What each of a number of sessions does, as the command line spells it:
//
//   decode 32x1024       one greedy step, after 1,024 tokens
//   decode 32x1024+4     a draft of 4 tokens, all kept, with a draw after each
//   prefill 4x2048       a prompt and its first token
//   prefill 1x15800+360  the same, after 15,800 tokens
//
// A last word changes how tokens are drawn: `temperature` (1), `top-p` (0.95), `top-k` (20, with
// that top_p), `masked` (the same, under a mask and a penalty), or `mtp` (the head guesses a
// draft).
struct ModelCase {
  static absl::StatusOr<ModelCase> Parse(std::string_view text);

  Phase phase;
  int sessions;
  int context;
  int tokens;
  Sampling sampling;
  bool masked = false;
  bool mtp = false;
  int checkpoints = 0;  // That each slice of a prefill leaves, after its last whole chunks.
};

// The sessions of a case, on a back end that has one language model and nothing else to do.
class Sessions {
 public:
  static constexpr int kMaxSteps = 64;  // Of a decode, each of which lengthens the context.
  static constexpr int kBatchTokens = 8192;

  static int64_t PoolBytes(const ModelCase& c, const Program& program);
  static int64_t StagingBytes(const ModelCase& c);

  Sessions(const ModelCase& c, const Program& program, Backend& backend);

  // Gives every session its context.
  absl::Status Prepare();

  // Does what the case says, as the scheduler would, and returns the time of its kernels.
  absl::StatusOr<absl::Duration> Step();

 private:
  struct Session {
    Slot slot;
    Slot scratch;  // What a prefill writes, so that it can be repeated.
    std::vector<Page> pages;
    std::vector<Slot> checkpoints;
  };

  struct Masks final : TokenMasks {
    std::span<const uint32_t> Wait(int /*draw*/) override { return words; }

    std::vector<uint32_t> words;
  };

  absl::StatusOr<absl::Duration> Run(Job job);
  absl::StatusOr<absl::Duration> Decode();
  absl::StatusOr<absl::Duration> Prefill(std::span<const Session> sessions, int64_t position,
                                         int tokens);
  Draws DrawsOf(int session, int count);
  std::span<const int32_t> RandomIds(int count);

  const ModelCase case_;
  Backend& backend_;
  std::vector<Session> sessions_;
  int64_t position_;
  std::span<int32_t> ids_;  // Random ones, in staging memory.
  ScoredToken* drawn_;
  Masks masks_;
  std::vector<SeenToken> seen_;
  std::mt19937 random_;
};

}  // namespace rondo::bench
