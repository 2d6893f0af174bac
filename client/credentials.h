// How a client proves who it is, and checks who the server is.
#pragma once

#include <filesystem>
#include <string>

namespace rondo::client {

// The default is plaintext, with no identity. Files are read once, when the client is made.
struct Credentials {
  bool tls = false;  // Any of the next three implies it.
  // PEM files. Without `ca_file`, the server's certificate is checked against the system's roots.
  std::filesystem::path ca_file;
  std::filesystem::path certificate_file;  // With `key_file`, for mutual TLS.
  std::filesystem::path key_file;

  // A bearer token, or a file that holds one, which wins. Without TLS it travels in the clear.
  std::string token;
  std::filesystem::path token_file;
};

}  // namespace rondo::client
