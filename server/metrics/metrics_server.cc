#include "server/metrics/metrics_server.h"

#include <exception>
#include <vector>

#include "absl/strings/str_cat.h"

namespace rondo {
namespace {

class Source final : public prometheus::Collectable {
 public:
  Source(Metrics& metrics, Engine& engine) : metrics_(metrics), engine_(engine) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    return metrics_.Collect(engine_);
  }

 private:
  Metrics& metrics_;
  Engine& engine_;
};

}  // namespace

absl::StatusOr<MetricsServer> MetricsServer::Start(const std::string& address, Metrics& metrics,
                                                   Engine& engine) {
  MetricsServer server;
  try {
    // A connection holds a thread until it has sent its request or has timed out. By default there
    // are two threads, and the timeout is 30 s.
    server.exposer_ = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", address, "num_threads", "32", "request_timeout_ms", "2000"});
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen for metrics on ", address,
                     ": the port is in use or not permitted, or the address is not this host's"));
  }
  server.source_ = std::make_shared<Source>(metrics, engine);
  server.exposer_->RegisterCollectable(server.source_);
  return server;
}

}  // namespace rondo
