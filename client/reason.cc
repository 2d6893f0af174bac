#include "client/reason.h"

#include <optional>
#include <string>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "rondo/v1/rondo.pb.h"

namespace rondo::client {
namespace {

constexpr std::string_view kReasonKey = "rondo-reason";
constexpr std::string_view kPositionKey = "rondo-position";

}  // namespace

absl::Status Failure(absl::StatusCode code, Reason reason, std::string_view message,
                     std::optional<int64_t> position) {
  absl::Status status(code, message);
  if (reason != Reason::kNone) {
    status.SetPayload(kReasonKey, absl::Cord(v1::Reason_Name(static_cast<int>(reason))));
  }
  if (position) status.SetPayload(kPositionKey, absl::Cord(absl::StrCat(*position)));
  return status;
}

Reason ReasonOf(const absl::Status& status) {
  const std::optional<absl::Cord> name = status.GetPayload(kReasonKey);
  return name ? ParseReason(std::string(*name)) : Reason::kNone;
}

bool IsInDoubt(const absl::Status& status) {
  return !status.ok() && ReasonOf(status) == Reason::kNone;
}

std::optional<int64_t> PositionOf(const absl::Status& status) {
  const std::optional<absl::Cord> text = status.GetPayload(kPositionKey);
  int64_t position = 0;
  if (text && absl::SimpleAtoi(std::string(*text), &position)) return position;
  return std::nullopt;
}

Reason ParseReason(std::string_view name) {
  v1::Reason reason{};
  return v1::Reason_Parse(name, &reason) ? static_cast<Reason>(reason) : Reason::kNone;
}

std::ostream& operator<<(std::ostream& out, Reason reason) {
  return out << v1::Reason_Name(static_cast<int>(reason));
}

}  // namespace rondo::client
