#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace grpc {
class Server;
}  // namespace grpc

namespace rondo {

// Both ends of PeerService, in proto/rondo/v1/fleet.proto. Its calls are thread-safe.
class Peers {
 public:
  // Runs on one of gRPC's threads, and may wait for a second. Returns whether the claim has ended.
  using OnRelease = std::function<bool(const std::string& file, const std::string& ticket)>;

  Peers(std::string replica, std::string secret);
  ~Peers();

  // Serves on HOST:PORT until StopListening, and returns the port.
  absl::StatusOr<int> Listen(const std::string& address, OnRelease on_release);
  void StopListening();

  // Waits for up to three seconds. A peer that has let a call time out gets only one at a time
  // until it answers again, so that it cannot tie up every thread that claims.
  absl::Status Release(const std::string& replica, const std::string& address,
                       const std::string& file, const std::string& ticket);

  // Whether this replica, and not a later one at its address, is running. The probe is a release of
  // a claim that does not exist.
  bool Answers(const std::string& replica, const std::string& address) {
    return Release(replica, address, /*file=*/"", /*ticket=*/"").ok();
  }

 private:
  class Service;
  struct Peer;

  std::shared_ptr<Peer> PeerAt(const std::string& replica, const std::string& address);

  const std::string replica_;
  const std::string secret_;
  std::unique_ptr<Service> service_;
  std::unique_ptr<grpc::Server> server_;

  std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Peer>> peers_;
};

}  // namespace rondo
