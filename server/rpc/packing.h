// Copies the tensors of appends into input records, and checks their values on the way.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "rondo/v1/rondo.pb.h"
#include "server/config/config.h"
#include "server/core/refusal.h"
#include "server/rpc/task_pool.h"

namespace rondo {

// An append that CountTokens accepted.
struct HostPacking {
  const Model& model;
  const v1::SessionAppend& request;
  int64_t tokens;
  std::byte* records;               // Room for `tokens` of them.
  std::optional<Refusal>& refusal;  // Set if a value is bad.
};

// One core's copies are slower than the wire, so `helpers` take a share of a large message. The
// records and the refusals do not depend on them.
void PackInputs(std::span<const HostPacking> appends, TaskPool& helpers);

}  // namespace rondo
