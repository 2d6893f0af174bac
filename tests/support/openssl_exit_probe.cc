// A library to preload. Once the program's exit handlers have run, it reports whether a thread that
// is still running could use OpenSSL.
#include <openssl/crypto.h>

#include <cstdio>

namespace {

[[gnu::destructor]] void Report() {
  const bool usable = OPENSSL_init_crypto(0, nullptr) == 1;
  std::fprintf(stderr, "OpenSSL is %s at exit\n", usable ? "usable" : "freed");
}

}  // namespace
