// The memory of an export or an import. It does not depend on the length of the session.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/page.h"
#include "server/backend/model_plan.h"
#include "server/base/limits.h"
#include "server/base/refusal.h"
#include "server/core/payload.h"
#include "server/rpc/environment.h"

namespace rondo {

// A lease of transfer staging.
struct TransferBuffer {
  std::optional<Refusal> Allocate(Environment& environment, FairShare::Claim& claim, int64_t size) {
    if (size == 0) return std::nullopt;
    if (auto refusal = claim.Grow(size)) return refusal;
    lease = environment.engine.transfer_staging().Allocate(size);
    if (lease == nullptr) {
      return Refuse(Reason::kOverloaded,
                    "the exports and imports in progress fill transfer_bytes (",
                    environment.config.limits.transfer_bytes, ")");
    }
    bytes = std::span(lease.get(), size);
    return std::nullopt;
  }

  Lease lease;
  std::span<std::byte> bytes;
};

// PagesPerPart, or fewer if two transfers would not otherwise fit. 0 for a model without pages.
inline int64_t PagesPerTransferPart(const Limits& limits, int64_t state_bytes, int64_t page_bytes) {
  if (page_bytes == 0) return 0;
  const int64_t room = (limits.transfer_bytes / 2 - state_bytes) / page_bytes - kMaxTailPages;
  return std::clamp<int64_t>(room, 1, PagesPerPart(page_bytes));
}

}  // namespace rondo
