#include "server/rpc/access.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <openssl/x509.h>

#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/security/auth_context.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_context.h"
#include "server/base/address.h"
#include "server/base/small_file.h"

namespace rondo {
namespace {

template <typename Object>
struct Pem {
  std::string text;
  std::shared_ptr<Object> first;
};

// gRPC would report a bad file only as a port that it cannot listen on, so each is parsed here too.
template <typename Object>
absl::StatusOr<Pem<Object>> ReadPem(const std::filesystem::path& path, std::string_view contents,
                                    Object* (*read)(BIO*, Object**, pem_password_cb*, void*),
                                    void (*destroy)(Object*)) {
  const auto fail = [&](const auto&... problem) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), ": ", problem...));
  };
  absl::StatusOr<std::string> text = ReadSmallFile(path);
  if (!text.ok()) return fail(text.status().message());
  const std::unique_ptr<BIO, decltype(&BIO_free)> source(
      BIO_new_mem_buf(text->data(), static_cast<int>(text->size())), BIO_free);
  const auto no_password = [](char*, int, int, void*) { return -1; };
  const std::shared_ptr<Object> first(read(source.get(), nullptr, no_password, nullptr), destroy);
  if (first == nullptr) return fail("is not ", contents, " in PEM form");
  return Pem<Object>{*std::move(text), first};
}

absl::StatusOr<Pem<X509>> ReadCertificates(const std::filesystem::path& path) {
  return ReadPem(path, "a certificate", PEM_read_bio_X509, X509_free);
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(const TlsFiles& tls) {
  if (tls.certificate.empty()) return grpc::InsecureServerCredentials();
  const auto chain = ReadCertificates(tls.certificate);
  if (!chain.ok()) return chain.status();
  const auto key =
      ReadPem(tls.key, "an unencrypted private key", PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!key.ok()) return key.status();
  if (X509_check_private_key(chain->first.get(), key->first.get()) != 1) {
    return absl::InvalidArgumentError(
        absl::StrCat(tls.key.string(), ": is not the key of ", tls.certificate.string()));
  }

  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({.private_key = key->text, .cert_chain = chain->text});
  if (!tls.client_ca.empty()) {
    const auto roots = ReadCertificates(tls.client_ca);
    if (!roots.ok()) return roots.status();
    options.pem_root_certs = roots->text;
    options.client_certificate_request = GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
  }
  return grpc::SslServerCredentials(options);
}

// A name other than `localhost` could resolve to anything.
bool IsLoopback(std::string_view address) {
  const std::string host = BareHostOf(address);
  if (in_addr v4{}; inet_pton(AF_INET, host.c_str(), &v4) == 1) {
    return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  if (in6_addr v6{}; inet_pton(AF_INET6, host.c_str(), &v6) == 1) {
    return IN6_IS_ADDR_LOOPBACK(&v6);
  }
  return absl::EqualsIgnoreCase(host, "localhost");
}

template <typename... Pieces>
Refusal Unauthenticated(const Pieces&... message) {
  return Refuse(Reason::kUnauthenticated, message...);
}

}  // namespace

absl::StatusOr<Access> Access::Make(const TlsFiles& tls, std::span<const Identity> identities) {
  Access access;
  auto credentials = MakeCredentials(tls);
  if (!credentials.ok()) return credentials.status();
  access.credentials_ = *std::move(credentials);
  access.encrypts_ = !tls.certificate.empty();
  access.verifies_clients_ = access.encrypts_ && !tls.client_ca.empty();
  for (const Identity& identity : identities) {
    if (identity.tokens.empty() && !access.verifies_clients_) {
      return absl::InvalidArgumentError(
          absl::StrCat("identity ", Quote(identity.name),
                       " could never call: it has no tokens, and there is no --tls-client-ca"));
    }
    access.names_.insert(identity.name);
    for (const std::string& token : identity.tokens) {
      access.names_by_token_[DigestOf(token)] = identity.name;
    }
  }
  return access;
}

Access::Digest Access::DigestOf(std::string_view token) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

std::optional<Refusal> Access::Identify(const grpc::ServerContextBase& call,
                                        std::string& identity) const {
  if (names_.empty() && !verifies_clients_) return std::nullopt;
  const auto& metadata = call.client_metadata();
  if (const auto found = metadata.find("authorization"); found != metadata.end()) {
    return IdentifyToken({found->second.data(), found->second.size()}, identity);
  }
  if (verifies_clients_) return IdentifyCertificate(call, identity);
  return Unauthenticated("this server needs a bearer token");
}

std::optional<Refusal> Access::IdentifyToken(std::string_view authorization,
                                             std::string& identity) const {
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return Unauthenticated("the metadata `authorization` must be `Bearer TOKEN`");
  }
  const auto found = names_by_token_.find(
      DigestOf(absl::StripAsciiWhitespace(authorization.substr(kScheme.size()))));
  if (found == names_by_token_.end()) return Unauthenticated("the bearer token is no identity's");
  identity = found->second;
  return std::nullopt;
}

std::optional<Refusal> Access::IdentifyCertificate(const grpc::ServerContextBase& call,
                                                   std::string& identity) const {
  const std::shared_ptr<const grpc::AuthContext> peer = call.auth_context();
  std::vector<grpc::string_ref> names = peer->FindPropertyValues(GRPC_X509_CN_PROPERTY_NAME);
  if (names.empty() || names.front().empty()) {
    names = peer->FindPropertyValues(GRPC_PEER_SPIFFE_ID_PROPERTY_NAME);
  }
  if (names.empty()) {
    return Unauthenticated("the client certificate has neither a common name nor a SPIFFE ID");
  }
  const std::string_view name(names.front().data(), names.front().size());
  if (!names_.empty() && !names_.contains(name)) {
    return Unauthenticated("the client certificate is for ", Quote(name), ", which is no identity");
  }
  identity = name;
  return std::nullopt;
}

absl::Status Access::CheckExposure(std::string_view address) const {
  if (IsLoopback(address) || verifies_clients_ || !names_.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "will not listen on ", address,
      " with no authentication, since whoever can reach it could read and change every session: "
      "add --identities or --tls-client-ca, or accept that with --allow-unauthenticated"));
}

std::optional<std::string> Access::WarningFor(std::string_view address) const {
  if (IsLoopback(address) || verifies_clients_) return std::nullopt;
  if (names_.empty()) {
    return absl::StrCat("listening on ", address,
                        " with no authentication: whoever can reach it can read and change every "
                        "session (see --identities and --tls-client-ca)");
  }
  if (encrypts_) return std::nullopt;
  return absl::StrCat(
      "listening on ", address,
      " without TLS: bearer tokens cross the network in the clear (see --tls-cert)");
}

}  // namespace rondo
