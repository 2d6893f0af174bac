#include "server/net/anonymous_connections.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <chrono>
#include <thread>

namespace rondo {
namespace {

// 0 unless it is a socket.
ino_t InodeOf(int socket) {
  struct stat status = {};
  return fstat(socket, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

}  // namespace

void AnonymousConnections::Add(const Listener::Connection& connection) {
  const Entry entry{connection.peer, connection.socket.get(), InodeOf(connection.socket.get())};
  {
    const std::lock_guard lock(mutex_);
    Remove(entry.peer);
    by_peer_[entry.peer] = entries_.insert(entries_.end(), entry);
    if (entries_.size() > capacity_) {
      ShutDown(closing_.emplace_back(entries_.front()));
      Remove(closing_.back().peer);
    }
    size_ = entries_.size();
  }
  if (closing_.size() > capacity_ / 4) {
    AwaitClose(closing_.front());
    closing_.pop_front();
  }
}

void AnonymousConnections::MarkAuthenticated(const std::string& peer) {
  const std::lock_guard lock(mutex_);
  Remove(peer);
  size_ = entries_.size();
}

// Through a copy of the descriptor, which cannot be closed and used again after the comparison.
void AnonymousConnections::ShutDown(const Entry& entry) {
  const Descriptor socket(fcntl(entry.socket, F_DUPFD_CLOEXEC, 0));
  if (InodeOf(socket.get()) == entry.inode) shutdown(socket.get(), SHUT_RDWR);
}

void AnonymousConnections::AwaitClose(const Entry& entry) {
  constexpr int kMostMilliseconds = 250;
  for (int i = 0; i < kMostMilliseconds && InodeOf(entry.socket) == entry.inode; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void AnonymousConnections::Remove(const std::string& peer) {
  if (const auto node = by_peer_.extract(peer)) entries_.erase(node.mapped());
}

}  // namespace rondo
