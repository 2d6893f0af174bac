// A certificate authority that lasts as long as a test, so that no key is ever checked in.
#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>

#include "tests/e2e/harness/temporary_folder.h"

namespace rondo::test {

// Throws if OpenSSL fails, which fails the test.
class Authority {
 public:
  // The paths of PEM files.
  struct Issued {
    std::string certificate;
    std::string key;
  };

  Authority();

  const std::string& certificate() const { return root_.certificate; }

  // Good for a client or a server. An empty common name is left out. `alternative` is the subject
  // alternative name.
  Issued Issue(const std::string& common_name, const std::string& alternative = "IP:127.0.0.1");

 private:
  Issued Sign(const std::string& common_name, int extension, const std::string& value);

  TemporaryFolder folder_;
  int serial_ = 0;
  std::shared_ptr<EVP_PKEY> root_key_;
  std::shared_ptr<X509> root_certificate_;
  Issued root_;
};

}  // namespace rondo::test
