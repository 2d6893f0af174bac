// Times a real server beside a bare gRPC echo of the same bytes. docs/speed.md has the method.
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <functional>
#include <map>
#include <optional>
#include <regex>
#include <string>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "rondo/v1/rondo.grpc.pb.h"
#include "server/backend/cuda/handles.h"
#include "tests/bench/wire/load.h"
#include "tests/e2e/harness/test_server.h"
#include "tests/support/random_operator.h"
#include "tests/support/specs.h"

namespace rondo::bench {
namespace {

const OperatorSpec kSpec = test::TunedSpec(Family::kKda, DType::kBf16, 32, 32);

const test::Flags kSharedMemory = {{"--shared-memory", test::kSwitch}};

test::TestServer StartServer(test::Flags flags = {}, std::map<std::string, double> limits = {}) {
  // The server's defaults, in place of the small ones of tests.
  limits.insert({{"state_pool_bytes", 16e9},
                 {"staging_bytes", 1 << 29},
                 {"reply_cache_bytes", 1 << 28},
                 {"max_message_bytes", 1 << 26},
                 {"max_batch_bytes", 192 << 20},
                 {"prefill_slice_tokens", 4096},
                 {"host_tier_bytes", 0}});
  return test::TestServer({.models = {{"kda", test::RandomOperator(kSpec, 1)}}, .limits = limits},
                          test::Device::kCuda, std::move(flags));
}

// One tensor of `count` tokens, which repeat every 16.
std::string DenseRows(const InputTensor& input, int count) {
  const test::Tokens tokens(kSpec, 16, 1);
  std::string rows;
  for (int token = 0; token < count; ++token) {
    rows.append(reinterpret_cast<const char*>(tokens.record(token % 16)) + input.offset,
                NumElements(input.shape) * SizeOf(kSpec.dtype));
  }
  return rows;
}

LoadSpec OnTheWire(const test::TestServer& server, int sessions, int tokens) {
  v1::SessionAppend append;
  append.set_model("kda");
  for (const InputTensor& input : InputTensors(kSpec)) {
    v1::Tensor& tensor = *append.add_inputs();
    tensor.set_name(input.name);
    tensor.set_dtype(v1::DATA_TYPE_BF16);
    tensor.add_shape(tokens);
    tensor.mutable_shape()->Add(input.shape.begin(), input.shape.end());
    tensor.set_data(absl::Cord(DenseRows(input, tokens)));
  }
  LoadSpec spec = {.address = server.address(), .tokens_per_message = sessions * tokens};
  for (int i = 0; i < sessions; ++i) *spec.message.add_appends() = append;
  return spec;
}

// Appends whose tensors are in a region of GPU memory, which lasts as long as the process.
LoadSpec OnTheGpu(const test::TestServer& server, int sessions) {
  LoadSpec spec = {.address = server.address(), .tokens_per_message = sessions};
  std::string bytes(sessions * OutputBytesPerToken(kSpec), '\0');
  spec.message.mutable_shared_output()->set_region("tensors");
  for (const InputTensor& input : InputTensors(kSpec)) {
    v1::SharedTensor& tensor = *spec.message.add_shared_inputs();
    tensor.set_name(input.name);
    tensor.set_region("tensors");
    tensor.set_offset(bytes.size());
    bytes += DenseRows(input, sessions);
  }
  for (int i = 0; i < sessions; ++i) {
    v1::SessionAppend& append = *spec.message.add_appends();
    append.set_model("kda");
    append.set_shared_tokens(1);
  }

  cudaIpcMemHandle_t handle;
  CHECK_EQ(cudaIpcGetMemHandle(&handle, cuda::Upload<char>(bytes, "tensors").value().release()),
           cudaSuccess);
  v1::RegisterRegionRequest request;
  request.set_name("tensors");
  request.set_cuda_handle(std::string_view(handle.reserved, sizeof(handle)));
  request.set_bytes(bytes.size());
  v1::RegisterRegionResponse response;
  grpc::ClientContext context;
  const grpc::Status status = v1::RondoService::NewStub(Connect(server.address()))
                                  ->RegisterRegion(&context, request, &response);
  CHECK(status.ok()) << status.error_message();
  return spec;
}

LoadSpec Spread(LoadSpec spec, int groups, int connections, double rate = 0) {
  spec.groups = groups;
  spec.connections = connections;
  spec.rate = rate;
  return spec;
}

double ResidentMiB(pid_t process) {
  int64_t pages = 0;
  std::ifstream(absl::StrFormat("/proc/%d/statm", process)) >> pages >> pages;
  return static_cast<double>(pages * getpagesize()) / (1 << 20);
}

class Bench {
 public:
  Bench(absl::Duration span, absl::Duration overload_span)
      : span_(span), overload_span_(overload_span) {
    std::smatch port;
    std::string log;
    CHECK(test::Eventually(
        [&] { return std::regex_search(log = echo_.err(), port, std::regex("port (\\d+)\n")); }));
    echo_address_ = "127.0.0.1:" + port.str(1);
    absl::PrintF(
        "case\tserver\toffered\ttokens_per_s\trefused_per_s\tp50_ms\tp99_ms\trefusal_p99_ms\trss_"
        "mib\n");
  }

  // Lone and Saturated repeat, since the host's speed drifts by more than Rondo and the echo
  // differ.
  void Lone() {
    for (int round = 0; round < 15; ++round) BesideEcho("1 session", OnTheWire(server_, 1, 1));
  }

  void Saturated() {
    for (int round = 0; round < 7; ++round) {
      for (const int sessions : {1, 8, 32}) {
        BesideEcho(absl::StrFormat("256 sessions, %d a message", sessions),
                   Spread(OnTheWire(server_, sessions, 1), 256 / sessions, 8));
      }
    }
  }

  void Shared() const {
    const test::TestServer server = StartServer(kSharedMemory);
    const LoadSpec spec = OnTheGpu(server, 256);
    for (const int in_flight : {2, 4}) {
      BesideEcho(absl::StrFormat("shared, %d in flight", in_flight), Spread(spec, in_flight, 2),
                 server);
    }
  }

  void Mixed() {
    const LoadSpec prefill =
        OnTheWire(server_, 1, static_cast<int>(server_.Model("kda").max_append_tokens));
    BesideEcho("prefill", prefill);
    const LoadSpec decode = Spread(OnTheWire(server_, 1, 1), 64, 4, 6400);
    Measure("64 decode", decode);
    const Load beside(prefill);
    Measure("64 decode beside a prefill", decode);
  }

  void Curve() {
    for (const double rate : {5e3, 20e3, 50e3, 80e3, 110e3, 160e3}) {
      BesideEcho("curve", Spread(OnTheWire(server_, 8, 1), 32, 8, rate / 8));
    }
  }

  // Tensors are in shared memory, since a client on the same host could not send them through gRPC
  // at twice the rate that the server takes them.
  void Overload() const {
    constexpr int kGroups = 20;
    const test::TestServer server = StartServer(kSharedMemory, {{"max_queued_appends", 1024}});
    const LoadSpec spec = OnTheGpu(server, 256);
    // The same number of sessions as below, but only as many in flight as the queue holds.
    LoadSpec full = Spread(spec, kGroups, 4);
    full.max_in_flight = 1;
    const Tally peak = Measure("peak", full, server, overload_span_ / 8);
    const double messages = static_cast<double>(peak.committed) / peak.seconds / 256;
    std::optional<Load> load(Spread(spec, kGroups, kGroups, 2 * messages));
    for (int part = 0; part < 4; ++part) {
      absl::SleepFor(overload_span_ / 4);
      Report("overload", false, load->Take(), server.pid());
    }
    load.reset();
    Measure("peak", full, server, overload_span_ / 8);
  }

 private:
  static void Report(std::string_view name, bool echo, const Tally& tally, pid_t process) {
    const auto rate = [&](int64_t tokens) { return static_cast<double>(tokens) / tally.seconds; };
    absl::PrintF("%s\t%s\t%.0f\t%.0f\t%.0f\t%.3f\t%.3f\t%.3f\t%.0f\n", name,
                 echo ? "echo" : "rondo", rate(tally.sent), rate(tally.committed),
                 rate(tally.refused), Milliseconds(tally.latencies, 0.5),
                 Milliseconds(tally.latencies, 0.99), Milliseconds(tally.refusal_latencies, 0.99),
                 ResidentMiB(process));
    std::fflush(stdout);
  }

  Tally Measure(std::string_view name, const LoadSpec& spec, const test::TestServer& server,
                absl::Duration span) const {
    Load load(spec);
    absl::SleepFor(span / 4);
    load.Take();
    absl::SleepFor(span);
    Tally tally = load.Take();
    Report(name, spec.echo, tally, spec.echo ? echo_.id() : server.pid());
    return tally;
  }

  void Measure(std::string_view name, const LoadSpec& spec) const {
    Measure(name, spec, server_, span_);
  }

  void BesideEcho(std::string_view name, LoadSpec spec, const test::TestServer& server) const {
    Measure(name, spec, server, span_);
    spec.address = echo_address_;
    spec.echo = true;
    Measure(name, spec);
  }

  void BesideEcho(std::string_view name, LoadSpec spec) const {
    BesideEcho(name, std::move(spec), server_);
  }

  const absl::Duration span_;
  const absl::Duration overload_span_;
  const test::TestServer server_ = StartServer();
  test::Process echo_{"rondo-wire-bench", {"--echo"}};
  std::string echo_address_;
};

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) {
  using rondo::bench::Bench;
  const std::map<std::string, std::function<void(Bench&)>> all = {
      {"lone", &Bench::Lone},   {"saturated", &Bench::Saturated}, {"shared", &Bench::Shared},
      {"mixed", &Bench::Mixed}, {"curve", &Bench::Curve},         {"overload", &Bench::Overload}};
  std::vector<std::string> parts = {"lone", "saturated", "shared", "mixed", "curve", "overload"};
  double seconds = 2;
  double overload_seconds = 60;
  CLI::App app("Times a server on GPU 0 beside a gRPC echo, and prints tab-separated rows.");
  app.add_option("parts", parts, "All by default")->check(CLI::IsMember(all));
  app.add_option("--seconds", seconds, "Of each measurement")->check(CLI::PositiveNumber);
  app.add_option("--overload-seconds", overload_seconds)->check(CLI::PositiveNumber);
  app.add_flag_callback("--echo", rondo::bench::ServeEcho, "Be the echo");
  CLI11_PARSE(app, argc, argv);

  Bench bench(absl::Seconds(seconds), absl::Seconds(overload_seconds));
  for (const std::string& part : parts) all.at(part)(bench);
}
