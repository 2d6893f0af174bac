// Lets a model finish its reasoning before a grammar constrains it. SMG leaves that to the engine.
#pragma once

#include <cstdint>
#include <span>

#include "rondo/v1/rondo.pb.h"
#include "server/text/token_table.h"

namespace rondo::gateway {

// Whether the chat template has left the model at the start of its reasoning.
bool OpensReasoning(const TokenTable& tokens, std::span<const uint32_t> prompt);

// Makes the constrained text follow the end of that reasoning, with at most white space between.
void StartAfterReasoning(v1::Grammar& grammar);

}  // namespace rondo::gateway
