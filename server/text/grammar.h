// A grammar as the scheduler sees it. The folder grammar/ implements it with xgrammar.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "server/backend/draws.h"

namespace rondo {

// Where one generation stands in its grammar. The functions declared here are for one thread, and
// never wait: all matching is done on others.
class GrammarMatcher : public TokenMasks {
 public:
  // Takes the next token drawn, which is not a stop token.
  virtual void Add(int32_t id) = 0;

  // Starts on the masks for the next draw, and for one after each token of `guess`. The first
  // `unstoppable_draws` allow a stop token only if they allow nothing else. Nobody may still be
  // using the masks of the last call.
  virtual void Prepare(std::span<const int32_t> guess, int unstoppable_draws) = 0;

  // Why the mask for the token after those added allows none, or OK if it allows some.
  virtual absl::Status status() const = 0;
};

class Grammar {
 public:
  virtual ~Grammar() = default;

  virtual std::unique_ptr<GrammarMatcher> Start() const = 0;
};

}  // namespace rondo
