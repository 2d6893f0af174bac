#pragma once

#include <poll.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/descriptor.h"

namespace rondo {

// The listening TCP sockets of one HOST:PORT. One thread waits and accepts; any may interrupt it.
class Listener {
 public:
  struct Connection {
    Descriptor socket;  // It does not block.
    std::string peer;   // As gRPC names it, such as "ipv4:127.0.0.1:40312".
  };

  // Listens on each address of the host; `[::]` stands for those of IPv4 too. `purpose` is for the
  // error.
  static absl::StatusOr<Listener> Bind(const std::string& address, std::string_view purpose);

  int port() const { return port_; }

  // Waits for a connection or for one of `others`, whose `revents` it sets, for at most so long. A
  // negative time is for ever. Returns false once it has been interrupted.
  bool Wait(std::vector<pollfd>& others, int milliseconds) const;
  void Interrupt() const;

  // Nothing if no connection is waiting.
  std::optional<Connection> Accept();

 private:
  Listener();

  Descriptor interrupted_;  // An eventfd.
  std::vector<Descriptor> sockets_;
  size_t next_socket_ = 0;
  int port_ = 0;
};

}  // namespace rondo
