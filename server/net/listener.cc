#include "server/net/listener.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstring>
#include <memory>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/base/address.h"

namespace rondo {
namespace {

union SocketAddress {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
};

in_port_t& PortIn(SocketAddress& address) {
  return address.any.sa_family == AF_INET ? address.v4.sin_port : address.v6.sin6_port;
}

std::string UriOf(SocketAddress address) {
  std::array<char, INET6_ADDRSTRLEN> host{};
  const int port = ntohs(PortIn(address));
  if (address.any.sa_family == AF_INET) {
    inet_ntop(AF_INET, &address.v4.sin_addr, host.data(), host.size());
    return absl::StrCat("ipv4:", host.data(), ":", port);
  }
  inet_ntop(AF_INET6, &address.v6.sin6_addr, host.data(), host.size());
  return absl::StrCat("ipv6:%5B", host.data(), "%5D:", port);
}

void TurnOn(const Descriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof(on));
}

// Returns 0 or an errno, and sets a port of 0 to the one that was chosen.
int ListenOn(const Descriptor& socket, SocketAddress& address, socklen_t size) {
  if (!socket.valid()) return errno;
  TurnOn(socket, SOL_SOCKET, SO_REUSEADDR);  // A restart need not wait for old connections to go.
  if (address.any.sa_family == AF_INET6) TurnOn(socket, IPPROTO_IPV6, IPV6_V6ONLY);
  const bool listening = bind(socket.get(), &address.any, size) == 0 &&
                         listen(socket.get(), INT_MAX) == 0 &&
                         getsockname(socket.get(), &address.any, &size) == 0;
  return listening ? 0 : errno;
}

}  // namespace

Listener::Listener() : interrupted_(eventfd(0, EFD_CLOEXEC)) {}

absl::StatusOr<Listener> Listener::Bind(const std::string& address, std::string_view purpose) {
  const auto cannot = [&](std::string_view cause) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen for ", purpose, " on ", address, ": ", cause));
  };
  const std::string host = BareHostOf(address);
  const std::string port = address.substr(HostOf(address).size() + 1);
  const addrinfo wanted{.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(host == "::" ? nullptr : host.c_str(), port.c_str(), &wanted, &found)) {
    return cannot(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);

  Listener listener;
  std::set<std::string> seen;  // A hosts file may list an address twice.
  for (; found != nullptr; found = found->ai_next) {
    SocketAddress own{};
    std::memcpy(&own, found->ai_addr, found->ai_addrlen);
    if (!seen.insert(UriOf(own)).second) continue;
    if (listener.port_ != 0) PortIn(own) = htons(listener.port_);
    Descriptor socket(::socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    const int error = ListenOn(socket, own, found->ai_addrlen);
    if (error == EAFNOSUPPORT || error == EADDRNOTAVAIL) continue;  // As with IPv6 turned off.
    if (error == EADDRINUSE) return cannot("the port is in use");
    if (error != 0) return cannot(std::generic_category().message(error));
    listener.port_ = ntohs(PortIn(own));
    listener.sockets_.push_back(std::move(socket));
  }
  if (listener.sockets_.empty()) return cannot("the address is not this host's");
  return listener;
}

bool Listener::Wait(std::vector<pollfd>& others, int milliseconds) const {
  const size_t count = others.size();
  others.push_back({.fd = interrupted_.get(), .events = POLLIN});
  for (const Descriptor& socket : sockets_)
    others.push_back({.fd = socket.get(), .events = POLLIN});
  poll(others.data(), others.size(), milliseconds);
  const bool interrupted = others[count].revents != 0;
  others.resize(count);
  return !interrupted;
}

void Listener::Interrupt() const { eventfd_write(interrupted_.get(), 1); }

std::optional<Listener::Connection> Listener::Accept() {
  for (size_t tried = 0; tried < sockets_.size(); ++tried) {
    SocketAddress peer{};
    socklen_t size = sizeof(peer);
    Descriptor socket(accept4(sockets_[next_socket_++ % sockets_.size()].get(), &peer.any, &size,
                              SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket.valid()) {
      TurnOn(socket, IPPROTO_TCP, TCP_NODELAY);
      return Connection{std::move(socket), UriOf(peer)};
    }
    // The connection is still waiting, so the caller would spin.
    if (errno == EMFILE || errno == ENFILE) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
  return std::nullopt;
}

}  // namespace rondo
