#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <list>
#include <mutex>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/net/listener.h"

namespace rondo {

// The connections on which no caller has authenticated yet. When there are too many, the oldest is
// shut down. So anonymous peers cannot use up a port's connections, and a client that sends its
// token promptly always gets in. Thread-safe.
class AnonymousConnections {
 public:
  explicit AnonymousConnections(size_t capacity) : capacity_(capacity) {}

  // The socket stays its owner's, who may close it at any time. One that has been shut down counts
  // against the owner's own limit until then, so this waits a little if many are still open. Only
  // one thread may call it.
  void Add(const Listener::Connection& connection);
  // Call when a peer has authenticated. Harmless if it is not listed.
  void MarkAuthenticated(const std::string& peer);
  bool empty() const { return size_ == 0; }

 private:
  struct Entry {
    std::string peer;
    int socket;
    ino_t inode;  // Tells the socket from a later one with its number.
  };

  static void ShutDown(const Entry& entry);
  static void AwaitClose(const Entry& entry);
  void Remove(const std::string& peer);

  const size_t capacity_;
  std::deque<Entry> closing_;  // The latest that were shut down. Only Add uses it.
  std::mutex mutex_;
  std::list<Entry> entries_;  // The oldest first. Some may have been closed.
  absl::flat_hash_map<std::string, std::list<Entry>::iterator> by_peer_;
  std::atomic<size_t> size_ = 0;
};

}  // namespace rondo
