// From a GenerateRequest's controls to what the scheduler takes.
#pragma once

#include <optional>

#include "rondo/v1/rondo.pb.h"
#include "server/base/limits.h"
#include "server/base/refusal.h"
#include "server/core/generate.h"
#include "server/model/model.h"
#include "server/text/grammar/source.h"

namespace rondo {

// What the controls can add to a message, at their limits.
inline constexpr int64_t kMaxControlBytes = 320 << 10;
inline constexpr int64_t kMaxControlFields = 8192;

// Fills in all but the grammar, which it only checks: that must be compiled first.
std::optional<Refusal> ReadGenerateSettings(const Limits& limits, const Model& model,
                                            const v1::GenerateRequest& request,
                                            GenerateSettings& settings);

// The text to compile for a grammar that ReadGenerateSettings has accepted.
GrammarSource SourceOf(const v1::Grammar& grammar);

// Every field is set, but the seed.
v1::Sampling DescribeSampling(const Sampling& sampling);

}  // namespace rondo
