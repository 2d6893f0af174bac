#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/core/record.h"

namespace rondo {

// The bytes of a record in a session's file. docs/state.md gives the layout.
std::string EncodeRecord(const SessionRecord& record);

// Takes any bytes. Nothing if they are not a record, or are one of a newer version.
std::optional<SessionRecord> DecodeRecord(std::string_view bytes);

}  // namespace rondo
