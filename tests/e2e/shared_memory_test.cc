// Appends whose tensors are in shared memory. On a GPU the regions are CUDA's, otherwise the
// system's.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "client/connection.h"
#include "server/base/descriptor.h"
#include "tests/e2e/harness/channel.h"
#include "tests/e2e/harness/checked_session.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/support/specs.h"

#ifdef RONDO_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace rondo::test {
namespace {

using client::Reason;
using testing::HasSubstr;

constexpr int64_t kRegionBytes = 8 << 20;
constexpr int64_t kTensorBytes = 1 << 20;  // The output comes first, and then each input.

// Memory of this process, registered under a name.
class Memory {
 public:
  Memory(Device device, v1::RondoService::Stub& stub, const std::string& name) {
    request.set_name(name);
    request.set_bytes(kRegionBytes);
    if (device == Device::kCpu) {
      request.set_system_key(key_);
      EXPECT_EQ(ftruncate(file_.get(), kRegionBytes), 0);
    }
#ifdef RONDO_WITH_CUDA
    if (device == Device::kCuda) {
      cudaIpcMemHandle_t handle;
      EXPECT_EQ(cudaMalloc(&on_gpu_, kRegionBytes), cudaSuccess);
      EXPECT_EQ(cudaIpcGetMemHandle(&handle, on_gpu_), cudaSuccess);
      request.set_cuda_handle(std::string_view(handle.reserved, sizeof(handle)));
    }
#endif
    EXPECT_THAT(Register(stub, request), IsOk());
  }
  ~Memory() { shm_unlink(key_.c_str()); }

  static absl::Status Register(v1::RondoService::Stub& stub,
                               const v1::RegisterRegionRequest& request) {
    grpc::ClientContext context;
    v1::RegisterRegionResponse response;
    return client::StatusOf(stub.RegisterRegion(&context, request, &response), context);
  }

  void Put(int64_t offset, const std::vector<std::byte>& bytes) const {
#ifdef RONDO_WITH_CUDA
    if (on_gpu_ != nullptr)
      return CopyOnGpu(static_cast<char*>(on_gpu_) + offset, bytes.data(), bytes.size());
#endif
    EXPECT_EQ(pwrite(file_.get(), bytes.data(), bytes.size(), offset), std::ssize(bytes));
  }

  std::string Get(int64_t offset, int64_t size) const {
    std::string bytes(size, '\0');
#ifdef RONDO_WITH_CUDA
    if (on_gpu_ != nullptr)
      return CopyOnGpu(bytes.data(), static_cast<char*>(on_gpu_) + offset, size), bytes;
#endif
    EXPECT_EQ(pread(file_.get(), bytes.data(), size, offset), size);
    return bytes;
  }

  void Shrink() const { EXPECT_EQ(ftruncate(file_.get(), 10), 0); }

  v1::RegisterRegionRequest request;

 private:
#ifdef RONDO_WITH_CUDA
  static void CopyOnGpu(void* to, const void* from, size_t bytes) {
    EXPECT_EQ(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }

  void* on_gpu_ = nullptr;
#endif
  const std::string key_ = "/rondo-test-" + client::NewRequestId();
  const Descriptor file_{shm_open(key_.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600)};
};

std::unique_ptr<v1::RondoService::Stub> StubOf(const std::string& address) {
  return v1::RondoService::NewStub(OpenChannel(address));
}

MATCHER_P(AtPosition, position, "") { return std::cmp_equal(arg.position(), position); }

const OperatorSpec kSpec = TunedSpec(Family::kKda, DType::kBf16, 2, 2);

void PutInputs(const Memory& memory, const OperatorSpec& spec, const Tokens& tokens,
               int shift = 0) {
  int64_t offset = shift;
  for (const InputTensor& input : InputTensors(spec))
    memory.Put(offset += kTensorBytes, tokens.Dense(input.role));
}

class SharedMemory : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    server_.emplace(
        Config{.models = {{"tuned", RandomOperator(kSpec, 1)},
                          {"odd",
                           RandomOperator(MakeSpec(Family::kGla, DType::kFp32, 1, 3, 5, 7), 1)}}},
        GetParam(), Flags{{"--shared-memory", kSwitch}});
    stub_ = StubOf(server_->address());
    memory_.emplace(GetParam(), *stub_, "r");
  }

  // A message that opens a session for each count, on the rows of `tokens` in order.
  v1::AppendRequest Opening(const std::string& model, const Tokens& tokens,
                            const std::vector<int>& counts, int shift = 0) const {
    const OperatorSpec& spec = server_->op(model).spec;
    PutInputs(*memory_, spec, tokens, shift);
    v1::AppendRequest request;
    request.mutable_shared_output()->set_region("r");
    request.mutable_shared_output()->set_offset(shift);
    for (const InputTensor& input : InputTensors(spec)) {
      v1::SharedTensor& tensor = *request.add_shared_inputs();
      tensor.set_name(input.name);
      tensor.set_region("r");
      tensor.set_offset(request.shared_inputs_size() * kTensorBytes + shift);
    }
    for (const int count : counts) {
      v1::SessionAppend& append = *request.add_appends();
      append.set_model(model);
      append.set_session(client::NewRequestId());
      append.set_request_id("first");
      append.set_open(true);
      append.set_shared_tokens(count);
    }
    return request;
  }

  absl::StatusOr<v1::AppendResponse> Send(const v1::AppendRequest& request) const {
    grpc::ClientContext context;
    v1::AppendResponse response;
    absl::Status status = client::StatusOf(stub_->Append(&context, request, &response), context);
    if (!status.ok()) return status;
    return response;
  }

  // Checked against the reference.
  std::string OverTheWire(const std::string& model, const Tokens& tokens) const {
    return CheckedSession(*server_, model).Append(tokens);
  }

  std::optional<TestServer> server_;
  std::unique_ptr<v1::RondoService::Stub> stub_;
  std::optional<Memory> memory_;
};
RONDO_ON_EACH_DEVICE(SharedMemory);

TEST_P(SharedMemory, GivesTheSameBitsAsInlineTensorsAtAnyAlignment) {
  for (const std::string model : {"tuned", "odd"}) {
    const OperatorSpec& spec = server_->op(model).spec;
    for (const int shift : {0, 4, 1}) {
      for (const std::vector<int>& counts : {std::vector{1}, {1, 8, 130, 2}}) {
        const Tokens tokens(spec, 141, shift);
        const v1::AppendResponse response = Send(Opening(model, tokens, counts, shift)).value();
        const int64_t row = OutputBytesPerToken(spec);
        int64_t first = 0;
        for (int i = 0; i < std::ssize(counts); first += counts[i++]) {
          EXPECT_EQ(response.results(i).position(), counts[i])
              << response.results(i).error().message();
          EXPECT_EQ(response.results(i).outputs_size(), 0);
          EXPECT_TRUE(memory_->Get(shift + first * row, counts[i] * row) ==
                      OverTheWire(model, tokens.Slice(first, counts[i])));
        }
      }
    }
  }
}

// On a GPU the kernel writes to the region itself, unless a refusal leaves a gap in the rows.
TEST_P(SharedMemory, ADecodeWritesOnlyTheRowsOfItsCommits) {
  const Tokens tokens(kSpec, 6, 1);
  const int64_t row = OutputBytesPerToken(kSpec);
  const auto rows = [&](int first, int count) {
    return OverTheWire("tuned", tokens.Slice(first, count));
  };
  const std::string untouched(2 * row, 'x');
  for (const bool gap : {false, true}) {
    memory_->Put(0, std::vector(8 * row, std::byte{'x'}));
    v1::AppendRequest request = Opening("tuned", tokens, {1, 2, 3});
    request.mutable_appends(1)->set_open(!gap);
    EXPECT_EQ(Send(request).value().results(1).has_error(), gap);
    EXPECT_TRUE(memory_->Get(0, 8 * row) ==
                rows(0, 1) + (gap ? untouched : rows(1, 2)) + rows(3, 3) + untouched);
  }
}

TEST_P(SharedMemory, InputsCanBeSharedWithoutTheOutput) {
  const Tokens tokens(kSpec, 3, 1);
  const std::string expected = OverTheWire("tuned", tokens);
  v1::AppendRequest request = Opening("tuned", tokens, {3});
  request.clear_shared_output();
  EXPECT_TRUE(Send(request).value().results(0).outputs(0).data() == expected);

  // The retry's output comes from the cache.
  request.mutable_shared_output()->set_region("r");
  EXPECT_TRUE(Send(request).value().results(0).replayed());
  EXPECT_TRUE(memory_->Get(0, std::ssize(expected)) == expected);
}

TEST_P(SharedMemory, ABadValueFailsOnlyItsAppendAndLeavesItsSessionAsItWas) {
  const Tokens good(kSpec, 6, 1);
  v1::AppendRequest request = Opening("tuned", good, {2, 2, 2});
  const v1::AppendResponse opened = Send(request).value();
  for (int i = 0; i < 3; ++i) {
    v1::SessionAppend& append = *request.mutable_appends(i);
    append.set_open(false);
    append.set_request_id("second");
    append.set_epoch(opened.results(i).epoch());
    append.set_position(2);
  }
  const auto state = [&] {
    return server_->client().ExportSession("tuned", request.appends(1).session()).value().bytes;
  };
  const std::string before = state();

  for (const float value :
       {std::numeric_limits<float>::quiet_NaN(), std::numeric_limits<float>::infinity()}) {
    Tokens bad = good;
    bad.Set(Role::kValue, 3, 255, value);
    PutInputs(*memory_, kSpec, bad);
    const v1::AppendResponse response = Send(request).value();
    EXPECT_EQ(response.results(0).position(), 4);
    EXPECT_EQ(response.results(2).position(), 4);
    EXPECT_EQ(response.results(1).position(), 2);
    EXPECT_EQ(response.results(1).error().reason(), v1::REASON_BAD_VALUE);
    EXPECT_THAT(response.results(1).error().message(),
                testing::AllOf(HasSubstr("'v'"), HasSubstr("token 1")));
    EXPECT_TRUE(state() == before);
  }
}

TEST_P(SharedMemory, ARetryNeverRunsAgain) {
  v1::AppendRequest request = Opening("tuned", Tokens(kSpec, 1, 1), {1});
  ASSERT_EQ(Send(request).value().results(0).position(), 1);
  const v1::AppendResult again = Send(request).value().results(0);
  EXPECT_TRUE(again.replayed() && !again.has_error() && again.position() == 1);

  // The reply cache has only outputs that passed through the host, which a CUDA region's do not.
  request.mutable_shared_output()->set_offset(4096);
  const v1::AppendResult elsewhere = Send(request).value().results(0);
  EXPECT_EQ(elsewhere.error().reason(),
            GetParam() == Device::kCuda ? v1::REASON_REPLY_LOST : v1::REASON_UNSPECIFIED);
  EXPECT_EQ(elsewhere.position(), 1);
}

TEST_P(SharedMemory, MistakesAreNamed) {
  const auto spoilt = [&](void (*spoil)(v1::AppendRequest&)) {
    v1::AppendRequest request = Opening("tuned", Tokens(kSpec, 2, 1), {1, 1});
    spoil(request);
    return Send(request);
  };
  EXPECT_THAT(spoilt([](auto& r) { r.mutable_shared_inputs(0)->set_offset(kRegionBytes - 1023); }),
              IsRefused(Reason::kBadTensor, "takes 1024 bytes"));
  EXPECT_THAT(spoilt([](auto& r) { r.mutable_shared_output()->set_offset(-1); }),
              IsRefused(Reason::kBadTensor, "'output'"));
  EXPECT_THAT(spoilt([](auto& r) { r.mutable_shared_inputs(1)->set_region("x"); }),
              IsRefused(Reason::kUnknownRegion, "no region is registered as 'x'"));
  EXPECT_THAT(spoilt([](auto& r) { r.mutable_shared_inputs(1)->set_name("q"); }),
              IsRefused(Reason::kBadTensor, "repeated"));
  EXPECT_THAT(spoilt([](auto& r) { r.mutable_appends(1)->set_shared_tokens(-1); }),
              IsRefused(Reason::kTooLarge, "staging_bytes"));
  EXPECT_THAT(spoilt([](auto& r) { r.mutable_appends(1)->set_model("odd"); }),
              IsRefused(Reason::kBadRequest, "one model"));
  EXPECT_THAT(spoilt([](auto& r) { r.mutable_shared_inputs()->RemoveLast(); })
                  .value()
                  .results(0)
                  .error()
                  .message(),
              HasSubstr("'beta' is missing"));

  v1::RegisterRegionRequest region = memory_->request;
  region.set_offset(1);
  EXPECT_THAT(Memory::Register(*stub_, region), IsRefused(Reason::kBadRequest, "has only"));
  region.set_system_key("/no/such");
  EXPECT_THAT(Memory::Register(*stub_, region), IsRefused(Reason::kBadRequest, "cannot open"));
  region.set_cuda_handle(std::string(64, 'x'));
  EXPECT_THAT(Memory::Register(*stub_, region), IsRefused(Reason::kBadRequest, "cannot register"));
  // None of that replaced the region, or upset the device.
  EXPECT_EQ(spoilt([](auto&) {}).value().results(1).position(), 1);
}

TEST_P(SharedMemory, AShrunkRegionFailsOnlyItsMessage) {
  const v1::AppendRequest request = Opening("tuned", Tokens(kSpec, 1, 1), {1});
  const Memory system(Device::kCpu, *stub_, "r");
  system.Shrink();
  EXPECT_THAT(Send(request), IsRefused(Reason::kBadTensor, "has shrunk"));
  EXPECT_THAT(server_->client().GetSession("tuned", request.appends(0).session()),
              IsRefused(Reason::kUnknownSession));
}

// ADeadClientsRegionIsReleased runs this in a child process, as its client.
TEST(DyingClient, DISABLED_RegistersAndIsKilled) {
  // NOLINTBEGIN(concurrency-mt-unsafe): nothing changes the environment.
  const Memory memory(std::getenv("RONDO_TEST_CUDA") != nullptr ? Device::kCuda : Device::kCpu,
                      *StubOf(std::getenv("RONDO_TEST_SERVER")), "r");
  // NOLINTEND(concurrency-mt-unsafe)
  PutInputs(memory, kSpec, Tokens(kSpec, 20, 7));
  shm_unlink(memory.request.system_key().c_str());
  raise(SIGKILL);
}

TEST_P(SharedMemory, ADeadClientsRegionIsReleased) {
  v1::AppendRequest request = Opening("tuned", Tokens(kSpec, 20, 1), {20});
  std::vector<std::string> environment = {"RONDO_TEST_SERVER=" + server_->address(),
                                          "GTEST_TOTAL_SHARDS=1", "GTEST_SHARD_INDEX=0"};
  if (GetParam() == Device::kCuda) environment.emplace_back("RONDO_TEST_CUDA=1");
  ASSERT_EQ(Process("e2e_test", {"--gtest_also_run_disabled_tests", "--gtest_filter=DyingClient.*"},
                    environment)
                .Wait()
                .code,
            128 + SIGKILL);

  // A living client's region outlasts the same wait, and a retry still finds its output there.
  const Memory alive(GetParam(), *stub_, "alive");
  PutInputs(alive, kSpec, Tokens(kSpec, 20, 1));
  v1::AppendRequest own = request;
  own.mutable_appends(0)->set_session("another");
  own.mutable_shared_output()->set_region("alive");
  for (v1::SharedTensor& input : *own.mutable_shared_inputs()) input.set_region("alive");
  EXPECT_EQ(Send(own).value().results(0).position(), 20);

  // The server unmaps a CUDA region only once it has gone unused, so polling would keep it mapped.
  if (GetParam() == Device::kCuda) absl::SleepFor(absl::Seconds(7));
  EXPECT_TRUE(Eventually([&] { return GetParam() == Device::kCuda || !Send(request).ok(); }));
  EXPECT_THAT(Send(request), IsRefused(Reason::kUnknownRegion, "no region"));
  const v1::AppendResult again = Send(own).value().results(0);
  EXPECT_TRUE(again.replayed() && !again.has_error()) << again.error().message();
}

TEST_P(SharedMemory, AReusedRequestIdIsRefusedUnlessTheOutputReplacedTheInputs) {
  v1::AppendRequest request = Opening("tuned", Tokens(kSpec, 3, 1), {1, 2});
  ASSERT_EQ(Send(request).value().results(1).position(), 2);
  Tokens other(kSpec, 3, 1);
  other.Set(Role::kKey, 2, 255, 0.5);
  PutInputs(*memory_, kSpec, other);
  const v1::AppendResponse response = Send(request).value();
  EXPECT_TRUE(response.results(0).replayed());
  EXPECT_THAT(response.results(1).error().message(), HasSubstr("other values"));

  request = Opening("tuned", other, {3});
  request.mutable_shared_output()->set_offset(kTensorBytes);
  ASSERT_EQ(Send(request).value().results(0).position(), 3);
  EXPECT_TRUE(Send(request).value().results(0).replayed());
}

TEST_P(SharedMemory, AResultThatIsNotFiniteFailsOnlyItsAppend) {
  const OperatorSpec& spec = server_->op("odd").spec;
  Tokens tokens(spec, 3, 1);
  for (const Role role : {Role::kKey, Role::kValue}) tokens.Set(role, 1, 0, 1e20);
  const v1::AppendResponse response = Send(Opening("odd", tokens, {1, 1, 1})).value();
  EXPECT_EQ(response.results(1).error().reason(), v1::REASON_NOT_FINITE);
  EXPECT_THAT(response.results(),
              testing::ElementsAre(AtPosition(1), AtPosition(0), AtPosition(1)));
}

TEST(SharedMemoryFlag, IsOffByDefault) {
  const TestServer server(Flags{});
  v1::RegisterRegionRequest request;
  request.set_name("r");
  request.set_system_key("/rondo-test-none");
  EXPECT_THAT(Memory::Register(*StubOf(server.address()), request),
              IsRefused(Reason::kBadRequest, "--shared-memory"));
}

}  // namespace
}  // namespace rondo::test
