// A real rondo-server process on free loopback ports.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/client.h"
#include "client/session.h"
#include "tests/e2e/harness/config_file.h"
#include "tests/e2e/harness/process.h"
#include "tests/e2e/harness/reserved_port.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/support/test_main.h"

namespace rondo::test {

// Flags with their values. ServerArguments adds those for the CPU and free ports where missing.
using Flags = std::map<std::string, std::string>;
inline constexpr char kSwitch[] = "(none)";  // The value of a flag that takes none.
std::vector<std::string> ServerArguments(Flags flags);

class TestServer {
 public:
  // Both return once the server is ready, or throw with its log.
  explicit TestServer(const Config& config, Device device = Device::kCpu, Flags flags = {});
  explicit TestServer(Flags flags);
  ~TestServer();  // Stops it, unless the test has.

  // Sends SIGTERM, and fails the test unless the exit is clean. Returns the log.
  std::string Stop();

  // Sends a signal and waits for the exit, whatever it is.
  Exit End(int signal);

  // After Stop or End, starts it again with the same flags and gRPC port, so clients carry on.
  void Restart();

  pid_t pid() const { return process_->id(); }
  std::string log() const { return process_->err(); }

  Device device() const { return device_; }
  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }
  const std::string& health_address() const { return health_address_; }  // With --health-listen.
  const Operator& op(const std::string& model) const { return config_.models.at(model); }

  // It makes one attempt at each call, so that a test sees every refusal.
  const client::Client& client() const { return *client_; }

  client::ModelInfo Model(std::string_view name) const;

  // A session that is not open yet, with an id never used before.
  client::Session NewSession(std::string_view model) const;

  // Starts or runs `rondo ARGUMENTS --server ADDRESS`.
  Process StartCommand(std::vector<std::string> arguments) const;
  Exit Command(std::vector<std::string> arguments) const;

  // The text of /metrics.
  std::string Scrape() const;

  // The sum of a metric's samples that have all of the labels, each given as `key="value"`.
  // Throws if there is none, so that a misspelt or renamed metric cannot pass for 0.
  double Metric(std::string_view name, const std::vector<std::string>& labels = {}) const;

 private:
  void Start();

  Config config_;
  Device device_ = Device::kCpu;
  TemporaryFolder folder_;
  ReservedPort port_;
  Flags flags_;
  std::optional<Process> process_;
  bool ended_ = false;
  std::string address_;
  std::string metrics_address_;
  std::string health_address_;
  std::optional<client::Client> client_;
};

}  // namespace rondo::test
