#include "client/reason.h"

#include <optional>
#include <string>

#include "absl/strings/cord.h"
#include "rondo/v1/rondo.pb.h"

namespace rondo::client {
namespace {

static_assert(static_cast<int>(Reason::kBeyondDraft) == v1::Reason_MAX);

constexpr std::string_view kPayloadKey = "rondo-reason";

}  // namespace

absl::Status Failure(absl::StatusCode code, Reason reason, std::string_view message) {
  absl::Status status(code, message);
  if (reason != Reason::kNone) {
    status.SetPayload(kPayloadKey, absl::Cord(v1::Reason_Name(static_cast<int>(reason))));
  }
  return status;
}

Reason ReasonOf(const absl::Status& status) {
  const std::optional<absl::Cord> name = status.GetPayload(kPayloadKey);
  return name ? ParseReason(std::string(*name)) : Reason::kNone;
}

Reason ParseReason(std::string_view name) {
  v1::Reason reason{};
  return v1::Reason_Parse(name, &reason) ? static_cast<Reason>(reason) : Reason::kNone;
}

std::ostream& operator<<(std::ostream& out, Reason reason) {
  return out << v1::Reason_Name(static_cast<int>(reason));
}

}  // namespace rondo::client
