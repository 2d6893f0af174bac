// Internal: converts between the library's structs and protobuf messages.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/messages.h"
#include "client/model.h"
#include "rondo/v1/rondo.pb.h"

namespace rondo::client {

v1::AppendRequest ToWire(std::span<const SessionAppend> appends);

v1::RewindRequest ToWire(const SessionRewind& rewind);

// Always returns `count` results, which fail if the response does not hold that many.
std::vector<AppendResult> FromWire(v1::AppendResponse response, size_t count);

SessionInfo FromWire(const v1::Session& session);

absl::StatusOr<ServerInfo> FromWire(const v1::ListModelsResponse& response);

}  // namespace rondo::client
