// From the gateway's request to the native one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "rondo/v1/rondo.pb.h"
#include "server/base/refusal.h"
#include "server/text/token_table.h"
#include "vllm/engine.pb.h"

namespace rondo::gateway {

namespace vllm = ::vllm::grpc::engine;

// SMG does not send on a few fields, so rondo-serve's middleware puts them in the request's id, as
// JSON with apostrophes for quotes: see middleware.wat. This adds them to the sampling parameters.
std::optional<Refusal> RestoreDroppedFields(vllm::GenerateRequest& request);

// Makes a request without a session, and without a seed. It refuses only what the native request
// cannot say, and leaves the values to the native checks. `tokens` is the model's, or null.
std::optional<Refusal> Translate(const v1::ModelInfo& model, const TokenTable* tokens,
                                 const vllm::GenerateRequest& given, v1::GenerateRequest& request);

// Where a checkpoint names none, the native API is greedy, but OpenAI's clients expect 1.
inline float DefaultTemperature(const v1::Sampling& defaults) {
  return defaults.temperature() > 0 ? defaults.temperature() : 1;
}

// Requires a request that Translate has accepted.
inline int CountReplies(const vllm::GenerateRequest& request) {
  return std::max(static_cast<int>(request.sampling_params().n()), 1);
}

// The first reply has the seed itself. No two replies of any requests share one unless their seeds
// and indices are equal.
inline uint64_t SeedOfReply(int32_t seed, int index) {
  return static_cast<uint64_t>(index) << 32U | static_cast<uint32_t>(seed);
}

}  // namespace rondo::gateway
