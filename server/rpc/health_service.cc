#include "server/rpc/health_service.h"

#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "grpc/health/v1/health.pb.h"
#include "server/rpc/guarded_service.h"

namespace rondo {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

class HealthService final : public GuardedService {
 public:
  HealthService(Environment& environment, const Access& access)
      : GuardedService("grpc.health.v1.Health", environment, access) {
    AddUnary(
        "Check",
        [this](const Call& call, const HealthCheckRequest& request, HealthCheckResponse& response) {
          std::unique_lock lock(mutex_);
          response.set_status(StatusOf(IsKnown(request)));
          lock.unlock();
          UnaryReactor* reactor = call.context.DefaultReactor();
          reactor->Finish(IsKnown(request) ? grpc::Status::OK
                                           : grpc::Status(grpc::NOT_FOUND, "no such service"));
          return reactor;
        },
        Callers::kAnyone);
    AddServerStream<HealthCheckRequest, HealthCheckResponse>(
        "Watch",
        [this](const Call&, const HealthCheckRequest& request) -> Writer* {
          return new Watch(*this, IsKnown(request));
        },
        {}, Callers::kAnyone);
  }

  void TurnUnready() override {
    const std::lock_guard lock(mutex_);
    serving_ = false;
    for (Watch* watch : watches_) watch->Advance();
  }

  void EndStreams() override {
    const std::lock_guard lock(mutex_);
    ended_ = true;
    for (Watch* watch : watches_) watch->Advance();
  }

 private:
  using Writer = grpc::ServerWriteReactor<HealthCheckResponse>;

  // Sends the status, and then each change of it. The service's mutex guards its members.
  class Watch final : public Writer {
   public:
    Watch(HealthService& service, bool known) : service_(service), known_(known) {
      const std::lock_guard lock(service_.mutex_);
      service_.watches_.insert(this);
      Advance();
    }

    void Advance() {
      if (busy_) return;
      const auto status = service_.StatusOf(known_);
      if (!cancelled_ && status != sent_.status()) {
        busy_ = true;
        sent_.set_status(status);
        StartWrite(&sent_);
      } else if (cancelled_ || service_.ended_) {
        busy_ = true;
        Finish({grpc::UNAVAILABLE, "the server is stopping"});
      }
    }

   private:
    void OnWriteDone(bool ok) override {
      const std::lock_guard lock(service_.mutex_);
      busy_ = false;
      cancelled_ |= !ok;
      Advance();
    }

    void OnCancel() override {
      const std::lock_guard lock(service_.mutex_);
      cancelled_ = true;
      Advance();
    }

    void OnDone() override {
      {
        const std::lock_guard lock(service_.mutex_);
        service_.watches_.erase(this);
      }
      delete this;
    }

    HealthService& service_;
    const bool known_;
    HealthCheckResponse sent_;
    bool busy_ = false;  // With a write, or for good once it has finished.
    bool cancelled_ = false;
  };

  static bool IsKnown(const HealthCheckRequest& request) {
    return request.service().empty() || request.service() == "rondo.v1.RondoService";
  }

  HealthCheckResponse::ServingStatus StatusOf(bool known) const {
    if (!known) return HealthCheckResponse::SERVICE_UNKNOWN;
    return serving_ ? HealthCheckResponse::SERVING : HealthCheckResponse::NOT_SERVING;
  }

  std::mutex mutex_;
  bool serving_ = true;
  bool ended_ = false;
  absl::flat_hash_set<Watch*> watches_;
};

}  // namespace

std::unique_ptr<HostedService> MakeHealthService(Environment& environment, const Access& access) {
  return std::make_unique<HealthService>(environment, access);
}

}  // namespace rondo
