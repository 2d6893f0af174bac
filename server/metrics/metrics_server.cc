#include "server/metrics/metrics_server.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "prometheus/text_serializer.h"

namespace rondo {
namespace {

constexpr size_t kMaxScrapes = 32;
constexpr size_t kMaxRequestBytes = 16 << 10;
constexpr std::chrono::seconds kScrapeTimeout(10);

std::string HttpHeader(std::string_view status, size_t body_bytes) {
  return absl::StrCat("HTTP/1.1 ", status,
                      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8"
                      "\r\nContent-Length: ",
                      body_bytes, "\r\nConnection: close\r\n\r\n");
}

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const std::string& address,
                                                                    Metrics& metrics,
                                                                    Engine& engine) {
  ABSL_ASSIGN_OR_RETURN(Listener listener, Listener::Bind(address, "metrics"));
  return std::unique_ptr<MetricsServer>(new MetricsServer(std::move(listener), metrics, engine));
}

MetricsServer::MetricsServer(Listener listener, Metrics& metrics, Engine& engine)
    : listener_(std::move(listener)),
      metrics_(metrics),
      engine_(engine),
      thread_([this] { Run(); }) {}

void MetricsServer::Run() {
  std::vector<pollfd> events;
  while (listener_.Wait(events, scrapes_.empty() ? -1 : 1000)) {
    const auto now = std::chrono::steady_clock::now();
    auto scrape = scrapes_.begin();
    for (const pollfd& event : events) {
      const bool open = now < scrape->deadline && (event.revents == 0 || Advance(*scrape));
      scrape = open ? std::next(scrape) : scrapes_.erase(scrape);
    }
    // One at a time, so that a request is read before later connections can push it out.
    if (auto connection = listener_.Accept()) Add(std::move(connection->socket));

    events.clear();
    for (const Scrape& each : scrapes_) {
      events.push_back({.fd = each.socket.get(), .events = POLLIN});
      if (!each.response.empty()) events.back().events = POLLOUT;
    }
  }
}

void MetricsServer::Add(Descriptor socket) {
  if (scrapes_.size() == kMaxScrapes) {
    const auto silent =
        std::ranges::find_if(scrapes_, [](const Scrape& each) { return each.response.empty(); });
    scrapes_.erase(silent != scrapes_.end() ? silent : scrapes_.begin());
  }
  scrapes_.push_back({std::move(socket), std::chrono::steady_clock::now() + kScrapeTimeout});
}

bool MetricsServer::Advance(Scrape& scrape) const {
  auto& [socket, deadline, request, response, sent] = scrape;
  if (response.empty()) {
    std::array<char, 4096> buffer;
    const ssize_t size = recv(socket.get(), buffer.data(), buffer.size(), 0);
    if (size <= 0) return size < 0 && errno == EAGAIN;
    request.append(buffer.data(), size);
    if (!absl::StrContains(request, "\n\r\n") && !absl::StrContains(request, "\n\n")) {
      return request.size() < kMaxRequestBytes;
    }
    response = Respond(request);
  }
  const ssize_t size = send(socket.get(), &response[sent], response.size() - sent, MSG_NOSIGNAL);
  if (size < 0) return errno == EAGAIN;
  sent += size;
  return sent < response.size();
}

std::string MetricsServer::Respond(std::string_view request) const {
  const auto [method, path] = static_cast<std::pair<std::string_view, std::string_view>>(
      absl::StrSplit(request, absl::ByAnyChar(" ?")));
  if (path != "/metrics" && path != "/metrics/") return HttpHeader("404 Not Found", 0);
  if (method != "GET" && method != "HEAD") return HttpHeader("501 Not Implemented", 0);
  const std::string body = prometheus::TextSerializer().Serialize(metrics_.Collect(engine_));
  return absl::StrCat(HttpHeader("200 OK", body.size()), method == "GET" ? body : "");
}

}  // namespace rondo
