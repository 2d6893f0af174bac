#pragma once

#include <chrono>
#include <cstddef>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/net/listener.h"

namespace rondo {

// Serves /metrics over HTTP, until it is destroyed. Its one thread never waits for a connection, so
// silent or slow ones delay no scrape. The Prometheus library's own server gives each a thread.
class MetricsServer {
 public:
  // `address` is HOST:PORT. The metrics and the engine must outlive the server.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const std::string& address,
                                                              Metrics& metrics, Engine& engine);
  ~MetricsServer() { listener_.Interrupt(); }

  int port() const { return listener_.port(); }

 private:
  // One request and its response, after which the connection is closed.
  struct Scrape {
    Descriptor socket;
    std::chrono::steady_clock::time_point deadline;
    std::string request;
    std::string response;  // Empty until the request is whole.
    size_t sent = 0;
  };

  MetricsServer(Listener listener, Metrics& metrics, Engine& engine);

  void Run();
  void Add(Descriptor socket);
  // Reads or writes what it can. Returns false once the connection is to be closed.
  bool Advance(Scrape& scrape) const;
  std::string Respond(std::string_view request) const;

  Listener listener_;
  Metrics& metrics_;
  Engine& engine_;
  std::list<Scrape> scrapes_;  // The oldest first.
  std::jthread thread_;
};

}  // namespace rondo
