// Internal: the gRPC side of a Client, and the metadata that goes with its calls.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "client/messages.h"
#include "client/reason.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "rondo/v1/rondo.grpc.pb.h"

namespace rondo::client {

struct Connection {
  explicit Connection(std::shared_ptr<grpc::Channel> to) : channel(std::move(to)), stub(channel) {}

  std::shared_ptr<grpc::Channel> channel;
  v1::RondoService::Stub stub;
};

// The session that all of the appends are for, or an empty string.
inline std::string SoleSession(std::span<const SessionAppend> appends) {
  const bool mixed = std::ranges::adjacent_find(appends, std::ranges::not_equal_to(),
                                                &SessionAppend::session) != appends.end();
  return appends.empty() || mixed ? "" : appends.front().session;
}

// Tells proxies which session a call is about. Metadata must be printable ASCII, so the id is
// percent-encoded as in a URL.
inline void Route(grpc::ClientContext& context, std::string_view session) {
  if (session.empty()) return;
  // An overlong id should get the server's clear refusal, not gRPC's for oversized metadata.
  constexpr size_t kMaxIdBytes = 256;
  std::string value;
  for (const unsigned char c : session.substr(0, kMaxIdBytes)) {
    if (absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_' || c == '~') {
      value.push_back(static_cast<char>(c));
    } else {
      absl::StrAppendFormat(&value, "%%%02X", c);
    }
  }
  context.AddMetadata("rondo-session", value);
}

// The status of a finished call, with the reason from its trailing metadata.
inline absl::Status StatusOf(const grpc::Status& status, const grpc::ClientContext& context) {
  if (status.ok()) return absl::OkStatus();
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto name = trailers.find("rondo-reason");
  const Reason reason = name == trailers.end()
                            ? Reason::kNone
                            : ParseReason({name->second.data(), name->second.size()});
  return Failure(static_cast<absl::StatusCode>(status.error_code()), reason,
                 status.error_message());
}

}  // namespace rondo::client
