// Copies the tensors of appends into input records, and checks and digests their values on the way.
#pragma once

#include <cstddef>
#include <span>

#include "rondo/v1/rondo.pb.h"
#include "server/backend/device_memory.h"
#include "server/base/task_pool.h"
#include "server/config/config.h"
#include "server/core/request.h"

namespace rondo {

// An append that CountTokens accepted.
struct HostPacking {
  const Model& model;
  const v1::SessionAppend& request;
  // Room for the append's tokens. Null if there is none: it may yet be a retry, which needs only
  // its digest.
  std::byte* records;
  Append& append;  // Gets its `input_digest` and `outsized`, or a refusal if a value is bad.
};

// One core's copies are slower than the wire, so `helpers` take a share of a large message. The
// results do not depend on them.
void PackInputs(std::span<const HostPacking> appends, TaskPool& helpers);

// For tokens that the GPU packed: sets the append's `input_digest` and `outsized`, or its refusal,
// as PackInputs does on the host.
void AcceptPacked(std::span<const PackedToken> tokens, Append& append);

}  // namespace rondo
