// A load of appends with as little work on the client's side as gRPC allows, so that the same bytes
// can go to Rondo or to an echo.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "grpcpp/channel.h"
#include "rondo/v1/rondo.pb.h"

namespace rondo::bench {

struct LoadSpec {
  std::string address;
  // What comes back is as large as Rondo's outputs, and means nothing.
  bool echo = false;
  // Every message is this one, with its appends given their sessions, positions and ids.
  v1::AppendRequest message;
  int tokens_per_message = 0;
  // A group of sessions has one message in flight at a time. The groups share the connections, each
  // of which has one stream.
  int groups = 1;
  int connections = 1;
  int max_in_flight = std::numeric_limits<int>::max();  // On each connection.
  // Messages a second, or 0 to send each as soon as its group is free. One that is due while no
  // group is free is skipped.
  double rate = 0;
};

struct Tally {
  double seconds = 0;
  int64_t sent = 0;  // Tokens, as are the next two.
  int64_t committed = 0;
  int64_t refused = 0;
  std::vector<absl::Duration> latencies;  // Of messages that had commits, sorted.
  std::vector<absl::Duration> refusal_latencies;
};

double Milliseconds(const std::vector<absl::Duration>& sorted, double quantile);

// Runs from construction to destruction, which closes its sessions. An error other than a refusal
// for overload ends the process.
class Load {
 public:
  explicit Load(LoadSpec spec);
  ~Load();

  // What has happened since the last call.
  Tally Take();

 private:
  class State;
  std::unique_ptr<State> state_;
};

std::shared_ptr<grpc::Channel> Connect(const std::string& address);

// Logs its port, and answers until it is killed.
void ServeEcho();

}  // namespace rondo::bench
