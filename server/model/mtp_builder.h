// Turns the blocks of an MTP head into stages: see kernels/mtp.h.
#pragma once

#include "kernels/network.h"
#include "server/model/blocks.h"

namespace rondo {

// Adds to a language model that has been built from `stack` the stages that write the head's keys
// and values, and with `guesses` also the head itself.
void BuildMtpHead(const ResidualStack& stack, bool guesses, Network& network);

}  // namespace rondo
