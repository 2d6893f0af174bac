#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "server/base/descriptor.h"

namespace rondo::test {

// A loopback port that stays free for a server, also between its runs. While a socket is bound but
// not listening, the kernel picks its port for nobody else, yet a server may ask for it by number.
class ReservedPort {
 public:
  ReservedPort() {
    const int yes = 1;
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    if (setsockopt(holder_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0 ||
        bind(holder_.get(), reinterpret_cast<const sockaddr*>(&address), size) != 0 ||
        getsockname(holder_.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot reserve a port");
    }
    address_ = "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  }

  const std::string& address() const { return address_; }

 private:
  Descriptor holder_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::string address_;
};

}  // namespace rondo::test
