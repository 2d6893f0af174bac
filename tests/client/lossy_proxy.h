// A gRPC proxy on loopback that loses requests and replies on cue.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace rondo::test {

enum class Fault {
  kNone,
  kLoseRequest,  // UNAVAILABLE, and the server sees nothing.
  kLoseReply,    // UNAVAILABLE, after the server has done the work.
  kLoseStatus,   // Like kLoseReply, but UNKNOWN, as when a proxy gets no trailers.
  kOverload,     // Every append of the message, or the call, is refused with REASON_OVERLOADED.
  kStall,        // The server does the work, and no answer comes until the client gives up.
  kCut,          // Like kLoseReply, but a stream's first response arrives.
  kStopping,     // The call is refused with REASON_SHUTTING_DOWN.
  kExpire,       // Like kCut, but DEADLINE_EXCEEDED, as if the call's deadline had then passed.
  kSlow,         // An export takes over 3 s, in a steady trickle.
};

// An append that reached the proxy.
struct Seen {
  std::string route;  // The metadata `rondo-session` of its call.
  std::string request_id;
  int64_t tokens;
};

// Thread-safe. A lost message on a stream ends the stream.
class LossyProxy {
 public:
  explicit LossyProxy(const std::string& server_address);
  ~LossyProxy();

  const std::string& address() const;

  // The faults for the next append messages, generations, forks, imports, exports and closes, one
  // each. Later ones pass. A stalled generation or export delivers its first response.
  void Plan(std::vector<Fault> faults);

  // The appends since the last call.
  std::vector<Seen> TakeSeen();

  // The deadlines of the requests that Plan covers, since the last call. None is earlier than the
  // deadline that its client set.
  std::vector<std::chrono::system_clock::time_point> TakeDeadlines();

 private:
  class Service;

  std::unique_ptr<Service> service_;
};

}  // namespace rondo::test
