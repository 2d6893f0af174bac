#include "tests/e2e/harness/test_server.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <stdexcept>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace rondo::test {
namespace {

constexpr std::string_view kLoopback = "127.0.0.1:";

Flags WithConfig(Flags flags, const std::string& config, Device device) {
  flags.insert({{"--config", config}, {"--device", device == Device::kCpu ? "cpu" : "cuda:0"}});
  return flags;
}

// The loopback address that follows `words` in a whole line of the log, or an empty string.
std::string AddressAfter(std::string_view log, std::string_view words) {
  const std::string before_port = absl::StrCat(words, kLoopback);
  const size_t found = log.find(before_port);
  if (found == std::string_view::npos || !log.ends_with('\n')) return "";
  log.remove_prefix(found + before_port.size());
  return absl::StrCat(kLoopback, log.substr(0, log.find_first_not_of("0123456789")));
}

}  // namespace

std::vector<std::string> ServerArguments(Flags flags) {
  flags.insert(
      {{"--device", "cpu"}, {"--listen", "127.0.0.1:0"}, {"--metrics-listen", "127.0.0.1:0"}});
  if (!flags.contains("--state-dir")) flags.insert({"--no-state-dir", kSwitch});
  std::vector<std::string> arguments;
  for (const auto& [flag, value] : flags) {
    arguments.push_back(flag);
    if (value != kSwitch) arguments.push_back(value);
  }
  return arguments;
}

TestServer::TestServer(const Config& config, Device device, Flags flags)
    : config_(config),
      device_(device),
      flags_(WithConfig(std::move(flags), WriteConfig(config, folder_.path()), device)) {
  Start();
}

TestServer::TestServer(Flags flags) : flags_(std::move(flags)) { Start(); }

TestServer::~TestServer() {
  if (!ended_) Stop();
}

void TestServer::Start() {
  flags_.insert({"--listen", port_.address()});
  process_.emplace("rondo-server", ServerArguments(flags_));
  Eventually([this] {
    const std::string text = log();
    address_ = AddressAfter(text, "serving gRPC on ");
    metrics_address_ = AddressAfter(text, "metrics on ");
    health_address_ = AddressAfter(text, "health on ");
    return !address_.empty() || !process_->Running();
  });
  if (address_.empty()) throw std::runtime_error("the server did not start:\n" + log());
  ended_ = false;
  if (!client_) client_.emplace(address_, client::RetryPolicy{.max_attempts = 1});
}

std::string TestServer::Stop() {
  const Exit exit = End(SIGTERM);
  EXPECT_EQ(exit.code, 0) << exit.err;
  return exit.err;
}

Exit TestServer::End(int signal) {
  ended_ = true;
  process_->Signal(signal);
  return process_->Wait();
}

void TestServer::Restart() {
  Start();
  EXPECT_TRUE(Eventually([this] { return !absl::IsUnavailable(client().ListModels().status()); }))
      << "it did not reconnect";
}

client::ModelInfo TestServer::Model(std::string_view name) const {
  return client::FindModel(client().ListModels().value(), name).value();
}

client::Session TestServer::NewSession(std::string_view model) const {
  return {client(), Model(model), client::NewRequestId()};
}

Process TestServer::StartCommand(std::vector<std::string> arguments) const {
  arguments.insert(arguments.end(), {"--server", address_});
  return {"rondo", std::move(arguments), {"XDG_STATE_HOME=" + folder_ / "state-home"}};
}

Exit TestServer::Command(std::vector<std::string> arguments) const {
  return StartCommand(std::move(arguments)).Wait();
}

std::string TestServer::Scrape() const {
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(std::stoi(metrics_address_.substr(kLoopback.size()))),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  constexpr std::string_view kRequest = "GET /metrics HTTP/1.0\r\n\r\n";
  const int peer = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string response;
  if (connect(peer, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
      send(peer, kRequest.data(), kRequest.size(), MSG_NOSIGNAL) == std::ssize(kRequest)) {
    std::array<char, 1 << 16> buffer;
    for (ssize_t size; (size = read(peer, buffer.data(), buffer.size())) > 0;) {
      response.append(buffer.data(), size);
    }
  }
  close(peer);
  if (!absl::StrContains(response, " 200 OK")) throw std::runtime_error("no metrics: " + response);
  return response.substr(response.find("\r\n\r\n"));
}

double TestServer::Metric(std::string_view name, const std::vector<std::string>& labels) const {
  const std::string text = Scrape();
  std::optional<double> sum;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const auto has = [&](const std::string& label) { return absl::StrContains(line, label); };
    if (line.substr(0, line.find_first_of("{ ")) == name && std::ranges::all_of(labels, has)) {
      sum = sum.value_or(0) + std::stod(std::string(line.substr(line.rfind(' '))));
    }
  }
  if (!sum) {
    throw std::runtime_error(
        absl::StrCat("no sample of ", name, "{", absl::StrJoin(labels, ","), "}"));
  }
  return *sum;
}

}  // namespace rondo::test
