// Who may call, and as whom. Every gRPC service of the server asks the one Access.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "server/base/refusal.h"
#include "server/config/identities.h"

namespace grpc {
class ServerContextBase;
class ServerCredentials;
}  // namespace grpc

namespace rondo {

// PEM files.
struct TlsFiles {
  std::filesystem::path certificate;  // Empty for plaintext.
  std::filesystem::path key;
  std::filesystem::path client_ca;  // Unless empty, every client needs a certificate from it.
};

// Immutable, so any thread may use it.
class Access {
 public:
  // Unless `identities` is empty, only they may call. An error names the file at fault.
  static absl::StatusOr<Access> Make(const TlsFiles& tls, std::span<const Identity> identities);

  const std::shared_ptr<grpc::ServerCredentials>& credentials() const { return credentials_; }

  // A call's identity is that of its bearer token if it has one, so that a proxy with a certificate
  // of its own can pass its clients' tokens on, and otherwise that of its certificate. It is empty
  // if the server does not authenticate.
  std::optional<Refusal> Identify(const grpc::ServerContextBase& call, std::string& identity) const;

  // An error if HOST:PORT is beyond loopback and callers need no identity.
  absl::Status CheckExposure(std::string_view address) const;

  // What is unsafe about serving on HOST:PORT in this way, if anything.
  std::optional<std::string> WarningFor(std::string_view address) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest DigestOf(std::string_view token);

  Access() = default;

  std::optional<Refusal> IdentifyToken(std::string_view authorization, std::string& identity) const;
  std::optional<Refusal> IdentifyCertificate(const grpc::ServerContextBase& call,
                                             std::string& identity) const;

  std::shared_ptr<grpc::ServerCredentials> credentials_;
  bool encrypts_ = false;
  bool verifies_clients_ = false;
  absl::flat_hash_set<std::string> names_;
  // By SHA-256, so that the time a look-up takes says nothing about any token.
  absl::flat_hash_map<Digest, std::string> names_by_token_;
};

}  // namespace rondo
