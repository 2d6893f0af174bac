// Internal: converts between the library's structs and protobuf messages.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/messages.h"
#include "client/model.h"
#include "client/shared_memory.h"
#include "rondo/v1/rondo.pb.h"

namespace rondo::client {

// A request that so far names only its session.
template <typename Request>
Request About(const std::string& model, const std::string& session) {
  Request request;
  request.set_model(model);
  request.set_session(session);
  return request;
}

// The fields by which a request says what it expects to find.
template <typename Request>
Request Expecting(const auto& message) {
  auto request = About<Request>(message.model, message.session);
  request.set_epoch(message.epoch);
  request.set_position(message.position);
  request.set_request_id(message.request_id);
  return request;
}

// How many of the first appends can share a message, since their shared rows follow one another.
size_t CountAdjacent(std::span<const SessionAppend> appends);

// The server checks only a region's bounds, so rows past a batch's end would be another tensor's.
absl::Status CheckShared(std::span<const SessionAppend> appends);

// Requires appends that pass CheckShared.
v1::AppendRequest ToWire(std::span<const SessionAppend> appends);
v1::RewindRequest ToWire(const SessionRewind& rewind);
v1::ForkSessionRequest ToWire(const SessionFork& fork);
v1::RegisterRegionRequest ToWire(const Region& region);

// Always returns `count` results, which fail if the response does not hold that many.
std::vector<AppendResult> FromWire(v1::AppendResponse response, size_t count);

SessionInfo FromWire(const v1::Session& session);
absl::StatusOr<ServerInfo> FromWire(const v1::ListModelsResponse& response);

// In wire_generate.cc.

v1::GenerateRequest ToWire(const SessionGenerate& generate);
// Equal for equal requests, within this process.
size_t HashOf(const SessionGenerate& generate);

Sampling FromWire(const v1::Sampling& sampling);
Drawn FromWire(const v1::GenerateResponse& response);
LatestGeneration FromWire(const v1::GetSessionResponse& response);

}  // namespace rondo::client
