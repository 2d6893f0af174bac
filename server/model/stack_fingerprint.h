// The settings of a model's blocks that go into its fingerprint, beside its tensors.
//
// Snapshots hold fingerprints, so a model's must never change. A setting is therefore added only
// where it differs from the plain case, and a new kind of setting leaves older models as they were.
#pragma once

#include "server/model/blocks.h"
#include "server/model/fingerprint.h"

namespace rondo {

void AddSettingsOf(const Mixer& mixer, Fingerprint& fingerprint);

// The plain case is a stack of like mixers and SwiGLUs, with one epsilon and no multipliers. Which
// layer has which of them shows in the names of the tensors.
void AddSettingsOf(const ResidualStack& stack, Fingerprint& fingerprint);

}  // namespace rondo
