// The calls of a Client that stream one way: generation and snapshots.
#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/client.h"
#include "client/connection.h"
#include "client/reason.h"
#include "client/watchdog.h"
#include "client/wire.h"
#include "safetensors/safetensors.h"

namespace rondo::client {
namespace {

// A snapshot may take any time while it flows, so each attempt has the timeout to itself.
constexpr double kTransferEffort = 1;

// One attempt at a call that streams its responses. A failure of `take` cancels the call, and
// becomes its status. Given a duration for its limit, it ends only if the responses stall so long.
template <typename Request, typename Response>
absl::Status Read(Connection& connection, std::variant<Deadline, std::chrono::milliseconds> limit,
                  std::unique_ptr<grpc::ClientReader<Response>> (v1::RondoService::Stub::*method)(
                      grpc::ClientContext*, const Request&),
                  const Request& request, const auto& take) {
  const Deadline* const deadline = std::get_if<Deadline>(&limit);
  absl::Status taken;
  const auto attempt = [&](grpc::ClientContext& context) {
    const auto reader = (connection.stub().*method)(&context, request);
    std::optional<Watchdog> watchdog;
    if (deadline == nullptr) watchdog.emplace(context, std::get<std::chrono::milliseconds>(limit));
    for (Response response; taken.ok() && reader->Read(&response);) {
      connection.MarkReached();
      taken = take(response);
      if (watchdog) watchdog->Feed();
    }
    if (!taken.ok()) context.TryCancel();
    return watchdog ? watchdog->Explain(reader->Finish()) : reader->Finish();
  };
  const absl::Status ended = connection.CallOnce(deadline != nullptr ? *deadline : Deadline::max(),
                                                 request.session(), attempt);
  return taken.ok() ? ended : taken;
}

// One attempt at an export. Returns the snapshot's position.
absl::StatusOr<int64_t> Download(Connection& connection, const v1::ExportSessionRequest& request,
                                 absl::FunctionRef<absl::Status(std::string_view)> write) {
  int64_t position = 0;
  const auto take = [&](const v1::ExportSessionResponse& part) {
    position = static_cast<int64_t>(part.position());
    return write(part.data());
  };
  ABSL_RETURN_IF_ERROR(Read(connection, connection.policy().timeout,
                            &v1::RondoService::Stub::ExportSession, request, take));
  return position;
}

// Gives up to `size` bytes from `offset` of a file, and none at its end.
using Source = absl::FunctionRef<absl::StatusOr<std::string>(size_t offset, size_t size)>;

absl::StatusOr<SessionInfo> Upload(const Client& client, Connection& connection,
                                   const std::string& model, const std::string& id, Source source) {
  ABSL_ASSIGN_OR_RETURN(const ServerInfo server, client.ListModels());
  const size_t part_bytes = std::clamp<int64_t>(server.max_message_bytes / 2, 1, 1 << 20);
  v1::ImportSessionRequest first;
  *first.mutable_header() = About<v1::ImportSessionRequest::Header>(model, id);
  first.mutable_header()->set_request_id(NewRequestId());

  v1::ImportSessionResponse response;
  absl::Status read;
  const auto upload = [&](grpc::ClientContext& context) {
    Watchdog watchdog(context, connection.policy().timeout);
    const auto writer = connection.stub().ImportSession(&context, &response);
    size_t offset = 0;
    for (v1::ImportSessionRequest part = first; writer->Write(part); offset += part.data().size()) {
      absl::StatusOr<std::string> data = source(offset, part_bytes);
      read = data.status();
      if (!data.ok()) context.TryCancel();
      if (!data.ok() || data->empty()) break;
      part.set_data(*std::move(data));
      watchdog.Feed();
    }
    writer->WritesDone();
    const grpc::Status ended = watchdog.Explain(writer->Finish());
    return read.ok() ? ended : grpc::Status(grpc::StatusCode::ABORTED, "not to be retried");
  };
  const absl::Status sent = connection.Retry(
      [&](Deadline) { return connection.CallOnce(Deadline::max(), id, upload); }, kTransferEffort);
  ABSL_RETURN_IF_ERROR(read);
  ABSL_RETURN_IF_ERROR(sent);
  return FromWire(response.session());
}

// Nothing on the server remembers such a generation, so each attempt draws it from the start.
absl::Status GenerateAlone(Connection& connection, const SessionGenerate& generate,
                           absl::FunctionRef<bool(const Drawn&)> on_drawn) {
  v1::GenerateRequest request = ToWire(generate);
  if (!generate.sampling.seed) {
    request.mutable_sampling()->set_seed(absl::Uniform<uint64_t>(absl::BitGen()));
  }
  std::vector<int32_t> given;
  size_t received = 0;  // In this attempt.
  bool finished = false;
  const auto take = [&](const v1::GenerateResponse& response) {
    Drawn drawn = FromWire(response);
    const std::span old = std::span(given).subspan(received);
    const size_t repeated = std::min(old.size(), drawn.token_ids.size());
    received += drawn.token_ids.size();
    finished = drawn.finish != Finish::kUnfinished;
    if (!std::ranges::equal(old.first(repeated), std::span(drawn.token_ids).first(repeated)) ||
        (finished && received < given.size())) {
      finished = false;
      return absl::AbortedError("the stream broke, and the server then drew other tokens");
    }
    if (!given.empty()) {
      drawn.prompt_log_probabilities.clear();
      drawn.prompt_top_tokens.clear();
    }
    KeepLast(drawn, std::ssize(drawn.token_ids) - static_cast<int64_t>(repeated));
    given.insert(given.end(), drawn.token_ids.begin(), drawn.token_ids.end());
    if (on_drawn(drawn) || finished) return absl::OkStatus();
    return Failure(absl::StatusCode::kCancelled, Reason::kCancelled, "stopped on request");
  };
  const double effort = std::max(generate.effort, kTransferEffort);
  const auto attempt = [&](Deadline) {
    received = 0;
    const absl::Status status = Read(connection, TimeFor(connection.policy(), effort),
                                     &v1::RondoService::Stub::Generate, request, take);
    if (finished) return absl::OkStatus();
    return status.ok() ? absl::UnavailableError("the server ended the stream") : status;
  };
  return connection.Retry(attempt, effort);
}

}  // namespace

absl::Status Client::Generate(const SessionGenerate& generate,
                              absl::FunctionRef<bool(const Drawn&)> on_drawn) const {
  if (generate.session.empty()) return GenerateAlone(*connection_, generate, on_drawn);
  v1::GenerateRequest request = ToWire(generate);
  bool finished = false;
  const auto take = [&](const v1::GenerateResponse& response) {
    const Drawn drawn = FromWire(response);
    request.set_skip_tokens(request.skip_tokens() + drawn.token_ids.size());
    if (response.position() != request.position() + request.prompt_size() + request.skip_tokens()) {
      return absl::InternalError("the server skipped or repeated tokens of a generation");
    }
    finished = drawn.finish != Finish::kUnfinished;
    if (on_drawn(drawn) || finished) return absl::OkStatus();
    return Failure(absl::StatusCode::kCancelled, Reason::kCancelled, "stopped on request");
  };

  // No deadline suits every generation, so one that is still making progress resumes when its
  // deadline passes, as it does after a break.
  while (!finished) {
    const uint64_t before = request.skip_tokens();
    const auto attempt = [&](Deadline deadline) {
      absl::Status status =
          Read(*connection_, deadline, &v1::RondoService::Stub::Generate, request, take);
      if (status.ok() && !finished) status = absl::UnavailableError("the server ended the stream");
      const bool resumable =
          (IsTransient(status) || absl::IsDeadlineExceeded(status)) && policy().max_attempts > 1;
      return finished || (resumable && request.skip_tokens() > before) ? absl::OkStatus() : status;
    };
    ABSL_RETURN_IF_ERROR(connection_->Retry(attempt, before == 0 ? generate.effort : 0));
  }
  return absl::OkStatus();
}

absl::StatusOr<Snapshot> Client::ExportSession(const std::string& model,
                                               const std::string& id) const {
  const auto request = About<v1::ExportSessionRequest>(model, id);
  Snapshot snapshot;
  const auto write = [&](std::string_view part) {
    snapshot.bytes += part;
    return absl::OkStatus();
  };
  const auto attempt = [&](Deadline) -> absl::Status {
    snapshot.bytes.clear();
    ABSL_ASSIGN_OR_RETURN(snapshot.position, Download(*connection_, request, write));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(connection_->Retry(attempt, kTransferEffort));
  return snapshot;
}

absl::StatusOr<int64_t> Client::ExportToFile(const std::string& model, const std::string& id,
                                             const std::filesystem::path& path) const {
  const auto request = About<v1::ExportSessionRequest>(model, id);
  int64_t position = 0;
  const auto attempt = [&](Deadline) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(safetensors::Writer writer, safetensors::Writer::Create(path));
    const auto write = [&](std::string_view part) {
      return writer.Append(std::as_bytes(std::span(part)));
    };
    ABSL_ASSIGN_OR_RETURN(position, Download(*connection_, request, write));
    return std::move(writer).Commit();
  };
  ABSL_RETURN_IF_ERROR(connection_->Retry(attempt, kTransferEffort));
  return position;
}

absl::StatusOr<SessionInfo> Client::ImportSession(const std::string& model, const std::string& id,
                                                  const Snapshot& snapshot) const {
  return Upload(*this, *connection_, model, id,
                [&](size_t offset, size_t size) { return snapshot.bytes.substr(offset, size); });
}

absl::StatusOr<SessionInfo> Client::ImportFromFile(const std::string& model, const std::string& id,
                                                   const std::filesystem::path& path) const {
  const auto failure = [&] { return absl::ErrnoToStatus(errno, "cannot read " + path.native()); };
  std::ifstream file(path, std::ios::binary);
  if (!file) return failure();
  size_t next = 0;
  const auto read = [&](size_t offset, size_t size) -> absl::StatusOr<std::string> {
    file.clear();
    if (offset != next) file.seekg(static_cast<std::streamoff>(offset));  // A pipe cannot.
    std::string part(size, '\0');
    if (!file.read(part.data(), std::ssize(part)) && !file.eof()) return failure();
    part.resize(file.gcount());
    next = offset + part.size();
    return part;
  };
  return Upload(*this, *connection_, model, id, read);
}

}  // namespace rondo::client
