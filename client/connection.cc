// Connection, and the making of a Client.
#include "client/connection.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "client/client.h"
#include "client/reason.h"
#include "grpcpp/create_channel.h"

namespace rondo::client {
namespace {

namespace fs = std::filesystem;

// OpenSSL's exit handler would free state that gRPC's threads still use (gRPC issue 38539). Only
// the first call into OpenSSL can turn it off, and a user's main() may call it before any Client.
[[maybe_unused]] const int kOpenSslStarted = OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);

grpc::ChannelArguments Arguments() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // The server bounds its replies.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Otherwise all Clients of a process would share one connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Only this library knows what a lost attempt leaves in doubt, so it must see each one.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // The default pauses before reconnecting would outlast all our attempts.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // A connection that goes silent during a call is dropped within the sum of these two.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 3000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 5000);
  arguments.SetInt("grpc.http2.ping_timeout_ms", 5000);        // gRPC waits this long for any ping.
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);  // A long prefill sends nothing else.
  return arguments;
}

absl::StatusOr<std::string> ReadCredential(const fs::path& path) {
  constexpr size_t kMaxBytes = 4 << 20;
  std::string text(kMaxBytes, '\0');
  std::ifstream file(path);
  if (file.read(text.data(), kMaxBytes)) {
    return absl::InvalidArgumentError(absl::StrCat(path.native(), " is not under 4 MiB"));
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path.native()));
  text.resize(file.gcount());
  // Editors on Windows start a file with a byte-order mark.
  return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

// gRPC would report the wrong kind of file only as a channel that could not be made.
absl::StatusOr<std::string> ReadPem(const fs::path& path, std::string_view label) {
  if (path.empty()) return "";
  ABSL_ASSIGN_OR_RETURN(std::string pem, ReadCredential(path));
  if (absl::StrContains(pem, absl::StrCat(label, "-----"))) return pem;
  return absl::InvalidArgumentError(absl::StrCat(path.native(), " holds no PEM ", label));
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ReadTransport(const Credentials& from) {
  if (from.certificate_file.empty() != from.key_file.empty()) {
    return absl::InvalidArgumentError("mutual TLS needs both a certificate and its key");
  }
  if (!from.tls && from.ca_file.empty() && from.key_file.empty()) {
    return grpc::InsecureChannelCredentials();
  }
  grpc::SslCredentialsOptions options;
  ABSL_ASSIGN_OR_RETURN(options.pem_root_certs, ReadPem(from.ca_file, "CERTIFICATE"));
  ABSL_ASSIGN_OR_RETURN(options.pem_cert_chain, ReadPem(from.certificate_file, "CERTIFICATE"));
  ABSL_ASSIGN_OR_RETURN(options.pem_private_key, ReadPem(from.key_file, "PRIVATE KEY"));
  return grpc::SslCredentials(options);
}

absl::StatusOr<std::string> ReadToken(const Credentials& from) {
  std::string token = from.token;
  if (!from.token_file.empty()) {
    ABSL_ASSIGN_OR_RETURN(token, ReadCredential(from.token_file));
  }
  absl::StripAsciiWhitespace(&token);
  if (token.empty() && !from.token_file.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(from.token_file.native(), " holds no token"));
  }
  if (std::ranges::all_of(token, absl::ascii_isgraph)) return token;
  return absl::InvalidArgumentError("a token must be one word of printable ASCII");
}

// Metadata must be printable ASCII, so the id is percent-encoded as in a URL.
std::string EncodeSession(std::string_view session) {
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
  return value;
}

std::string_view Trailer(const grpc::ClientContext& context, const char* key) {
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto found = trailers.find(key);
  if (found == trailers.end()) return {};
  return {found->second.data(), found->second.size()};
}

}  // namespace

Client::Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

Client::Client(const std::string& address, RetryPolicy policy)
    : Client(std::make_shared<Connection>(address, grpc::InsecureChannelCredentials(),
                                          /*token=*/"", policy)) {}

absl::StatusOr<Client> Client::Create(const std::string& address, const Credentials& credentials,
                                      RetryPolicy policy) {
  ABSL_ASSIGN_OR_RETURN(const auto transport, ReadTransport(credentials));
  ABSL_ASSIGN_OR_RETURN(std::string token, ReadToken(credentials));
  return Client(std::make_shared<Connection>(address, transport, std::move(token), policy));
}

Connection::Connection(const std::string& address,
                       const std::shared_ptr<grpc::ChannelCredentials>& transport,
                       std::string token, RetryPolicy policy)
    : channel_(grpc::CreateCustomChannel(address, transport, Arguments())),
      stub_(channel_),
      token_(std::move(token)),
      policy_(policy) {}

void Connection::AddMetadata(grpc::ClientContext& context, std::string_view session) const {
  if (!token_.empty()) context.AddMetadata("authorization", absl::StrCat("Bearer ", token_));
  if (!session.empty()) context.AddMetadata("rondo-session", EncodeSession(session));
}

absl::Status Connection::CallOnce(Deadline deadline, std::string_view session, Attempt attempt) {
  grpc::ClientContext context;
  context.set_deadline(deadline);
  AddMetadata(context, session);
  absl::Status status = StatusOf(attempt(context), context);
  if (!IsInDoubt(status)) MarkReached();
  return status;
}

absl::Status Connection::Call(std::string_view session, Attempt attempt) {
  return Retry([&](Deadline deadline) { return CallOnce(deadline, session, attempt); });
}

absl::Status Connection::Retry(absl::FunctionRef<absl::Status(Deadline)> attempt,
                               double effort) const {
  return client::Retry(policy_, reached_, effort, attempt);
}

std::string FirstSession(std::span<const SessionAppend> appends) {
  return appends.empty() ? "" : appends.front().session;
}

absl::Status StatusOf(const grpc::Status& status, const grpc::ClientContext& context) {
  if (status.ok()) return absl::OkStatus();
  int64_t position = 0;
  const bool live = absl::SimpleAtoi(Trailer(context, "rondo-position"), &position);
  const Reason reason = ParseReason(Trailer(context, "rondo-reason"));
  auto code = static_cast<absl::StatusCode>(status.error_code());
  // Its server is stopping, or has died behind a proxy, which then cancels the call or ends it with
  // no status. Whoever cancels a call here reports a cause of their own instead.
  if ((code == absl::StatusCode::kCancelled || code == absl::StatusCode::kUnknown) &&
      reason == Reason::kNone) {
    code = absl::StatusCode::kUnavailable;
  }
  return Failure(code, reason, status.error_message(),
                 live ? std::optional(position) : std::nullopt);
}

}  // namespace rondo::client
