#include "tests/e2e/harness/authority.h"

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <stdexcept>

namespace rondo::test {
namespace {

void Check(bool succeeded) {
  if (!succeeded) throw std::runtime_error("OpenSSL could not make a certificate");
}

void AddToName(X509_NAME* name, const char* field, const std::string& text) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(text.c_str());
  Check(X509_NAME_add_entry_by_txt(name, field, MBSTRING_UTF8, bytes, -1, -1, 0) == 1);
}

std::shared_ptr<BIO> Create(const std::string& path) {
  return {BIO_new_file(path.c_str(), "w"), BIO_free};
}

}  // namespace

Authority::Authority() : root_(Sign("root", NID_basic_constraints, "critical,CA:TRUE")) {}

Authority::Issued Authority::Issue(const std::string& common_name, const std::string& alternative) {
  return Sign(common_name, NID_subject_alt_name, alternative);
}

// The first certificate signs itself, and becomes the root.
Authority::Issued Authority::Sign(const std::string& common_name, int extension,
                                  const std::string& value) {
  const std::shared_ptr<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"),
                                      EVP_PKEY_free);
  const std::shared_ptr<X509> owned(X509_new(), X509_free);
  X509* const certificate = owned.get();
  if (++serial_ == 1) {
    root_key_ = key;
    root_certificate_ = owned;
  }

  constexpr long kDay = 86'400;
  X509_set_version(certificate, X509_VERSION_3);
  ASN1_INTEGER_set(X509_get_serialNumber(certificate), serial_);
  X509_gmtime_adj(X509_getm_notBefore(certificate), -kDay);
  X509_gmtime_adj(X509_getm_notAfter(certificate), kDay);
  AddToName(X509_get_subject_name(certificate), "O", "Rondo tests");
  if (!common_name.empty()) AddToName(X509_get_subject_name(certificate), "CN", common_name);
  X509_set_issuer_name(certificate, X509_get_subject_name(root_certificate_.get()));
  const std::shared_ptr<X509_EXTENSION> added(
      X509V3_EXT_conf_nid(nullptr, nullptr, extension, value.c_str()), X509_EXTENSION_free);
  Check(added != nullptr && X509_add_ext(certificate, added.get(), -1) == 1);
  Check(X509_set_pubkey(certificate, key.get()) == 1);
  Check(X509_sign(certificate, root_key_.get(), EVP_sha256()) > 0);

  const std::string stem = folder_ / std::to_string(serial_);
  Issued issued{.certificate = stem + ".crt", .key = stem + ".key"};
  Check(PEM_write_bio_X509(Create(issued.certificate).get(), certificate) == 1);
  Check(PEM_write_bio_PrivateKey(Create(issued.key).get(), key.get(), nullptr, nullptr, 0, nullptr,
                                 nullptr) == 1);
  return issued;
}

}  // namespace rondo::test
