// The bytes of a record in a session's file: a version in one byte, and for version 2 a SavedRecord
// of proto/rondo/v1/record.proto. Version 1 is read but no longer written.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/core/record.h"

namespace rondo {

std::string EncodeRecord(const SessionRecord& record);

// Takes any bytes. UNIMPLEMENTED means a newer version, and DATA_LOSS that they are no record.
absl::StatusOr<SessionRecord> DecodeRecord(std::string_view bytes);

}  // namespace rondo
