// What keeps one client from hurting the rest: limits on messages, connections, stalls and shares.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <cstdint>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/append_stream.h"
#include "client/connection.h"
#include "grpcpp/generic/generic_stub.h"
#include "server/base/descriptor.h"
#include "tests/e2e/harness/channel.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/raw_requests.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test::guards {
namespace {

using client::Reason;
using testing::AllOf;
using testing::HasSubstr;

constexpr char kAnn[] = "secret-token-of-ann";
constexpr char kBen[] = "secret-token-of-ben";

// Each takes two bytes, and is in no message's schema.
std::string UnknownFields(int count) {
  std::string bytes(2 * static_cast<size_t>(count), '\0');
  for (size_t index = 0; index < bytes.size(); index += 2) bytes[index] = 15 << 3 | 2;
  return bytes;
}

// Connections to a loopback address that never send a byte.
std::vector<Descriptor> ConnectSilently(const std::string& address, int count) {
  const sockaddr_in peer{.sin_family = AF_INET,
                         .sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1))),
                         .sin_addr = {htonl(INADDR_LOOPBACK)}};
  std::vector<Descriptor> sockets;
  while (std::ssize(sockets) < count) {
    const int own = sockets.emplace_back(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
    EXPECT_EQ(connect(own, reinterpret_cast<const sockaddr*>(&peer), sizeof(peer)), 0);
  }
  return sockets;
}

class Guards : public testing::Test {
 protected:
  // Serves the operator "m" and the language model "lm" to Ann and Ben.
  void Start(std::map<std::string, double> limits = {}, Flags flags = {}) {
    WriteFile(folder_ / "identities.json",
              absl::StrCat(R"({"identities": [{"name": "ann", "tokens": [")", kAnn,
                           R"("]}, {"name": "ben", "tokens": [")", kBen, R"("]}]})"));
    flags["--identities"] = folder_ / "identities.json";
    Config config = SmallConfig(std::move(limits));
    config.checkpoints = {{"lm", SmallCheckpoint()}};
    server_.emplace(config, Device::kCpu, flags);

    channel_ = OpenNarrowChannel(server_->address());
    stub_ = v1::RondoService::NewStub(channel_);
  }

  void TearDown() override {
    for (grpc::ClientContext& context : contexts_) context.TryCancel();
  }

  // The context of a new call.
  grpc::ClientContext* As(const std::string& token) {
    grpc::ClientContext& context = contexts_.emplace_back();
    if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
    return &context;
  }

  client::Client ClientOf(const std::string& token) const {
    return client::Client::Create(server_->address(), {.token = token}, {.max_attempts = 1})
        .value();
  }

  client::Session SessionOf(const std::string& token, const std::string& model) const {
    const client::Client client = ClientOf(token);
    return {client, client::FindModel(client.ListModels().value(), model).value(), "s"};
  }

  // Sends one message to any method, unary or streaming.
  absl::Status Send(grpc::ClientContext* context, const std::string& method,
                    const std::string& bytes) const {
    const grpc::Slice slice(bytes);
    return Send(context, method, grpc::ByteBuffer(&slice, 1));
  }

  absl::Status Send(grpc::ClientContext* context, const std::string& method,
                    const grpc::ByteBuffer& request) const {
    grpc::ByteBuffer response;
    std::promise<grpc::Status> done;
    grpc::GenericStub(channel_).UnaryCall(
        context, "/" + method, {}, &request, &response,
        [&](grpc::Status status) { done.set_value(std::move(status)); });
    return client::StatusOf(done.get_future().get(), *context);
  }

  // Opens the session with this many tokens, and asks for their hidden states.
  static v1::AppendRequest Prefill(const std::string& session, int tokens) {
    v1::AppendRequest request = RawPrefill("lm", session, tokens);
    request.mutable_appends(0)->set_readout(v1::READOUT_HIDDEN);
    return request;
  }

  static v1::GenerateRequest LongReply(int64_t prompt_tokens) {
    return RawLongGeneration("lm", "reply", prompt_tokens);
  }

  int64_t PeakKibibytes() const {
    const std::string status = ReadFile(absl::StrCat("/proc/", server_->pid(), "/status"));
    return std::stoll(status.substr(status.find("VmHWM:") + 6));
  }

  TemporaryFolder folder_;
  std::optional<TestServer> server_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<v1::RondoService::Stub> stub_;
  std::deque<grpc::ClientContext> contexts_;
};

TEST_F(Guards, EveryMethodChecksTheCallerAndTheSizeBeforeItParses) {
  Start();
  std::vector<std::string> methods;
  const auto& native = *v1::AppendRequest::descriptor()->file()->service(0);
  methods.reserve(native.method_count());
  for (int index = 0; index < native.method_count(); ++index) {
    methods.push_back(absl::StrCat(native.full_name(), "/", native.method(index)->name()));
  }
  for (const char* name : {"ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig",
                           "ModelInfer", "SystemSharedMemoryRegister", "CudaSharedMemoryStatus"}) {
    methods.push_back(absl::StrCat("inference.GRPCInferenceService/", name));
  }
  for (const char* name : {"Generate", "Abort", "GetModelInfo", "GetServerInfo"}) {
    methods.push_back(absl::StrCat("vllm.grpc.engine.VllmEngine/", name));
  }
  const std::string many_fields = UnknownFields(300'000);
  for (const std::string& method : methods) {
    EXPECT_THAT(Send(As(""), method, "\xff\xff"), IsRefused(Reason::kUnauthenticated)) << method;
    EXPECT_THAT(Send(As(kAnn), method, "\xff\xff"), IsRefused(Reason::kBadRequest)) << method;
    EXPECT_THAT(Send(As(kAnn), method, many_fields), IsRefused(Reason::kTooLarge)) << method;
  }
  EXPECT_THAT(Send(As(kAnn), "rondo.v1.RondoService/ListModels", UnknownFields(1000)), IsOk());

  const std::string in_a_group = "\x7b" + many_fields + "\x7c";
  EXPECT_THAT(Send(As(kAnn), "rondo.v1.RondoService/Append", in_a_group),
              IsRefused(Reason::kTooLarge, "fields"));
  v1::AppendRequest long_shape = Prefill("s", 1);
  long_shape.mutable_appends(0)->mutable_inputs(0)->mutable_shape()->resize(300'000, 1);
  EXPECT_THAT(Send(As(kAnn), "rondo.v1.RondoService/Append", long_shape.SerializeAsString()),
              IsRefused(Reason::kTooLarge, "dimensions"));
}

TEST_F(Guards, ACompressedMessageWithNoTokenIsNotParsed) {
  Start();
  const std::string fields = UnknownFields(8 << 20);  // 16 MiB, and over 400 if it is parsed.
  const int64_t before = PeakKibibytes();
  for (const char* method :
       {"rondo.v1.RondoService/GetSession", "inference.GRPCInferenceService/ServerLive",
        "grpc.health.v1.Health/Check", "grpc.health.v1.Health/Watch",
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"}) {
    grpc::ClientContext* context = As("");
    context->set_compression_algorithm(GRPC_COMPRESS_GZIP);
    EXPECT_THAT(Send(context, method, fields),
                testing::AnyOf(IsRefused(Reason::kUnauthenticated), IsRefused(Reason::kTooLarge)));
  }
  EXPECT_LT(PeakKibibytes() - before, 200 << 10);
}

// With the default max_message_bytes, gRPC takes messages of up to 128 MiB. Once inflated, the
// first two messages are just within that, and the third is far beyond it.
TEST_F(Guards, AMessageWithNoTokenTakesUnderAGibibyteOfMemory) {
  Start({{"max_message_bytes", 64 << 20}, {"staging_bytes", 256 << 20}});
  const client::Client ben = ClientOf(kBen);
  const int64_t idle = PeakKibibytes();
  const grpc::Slice mebibyte(UnknownFields(1 << 19));
  for (const auto& [method, size] : {std::pair{"rondo.v1.RondoService/GetSession", 120},
                                     {"grpc.health.v1.Health/Check", 120},
                                     {"rondo.v1.RondoService/Append", 1100}}) {
    const std::vector slices(size, mebibyte);
    grpc::ClientContext* context = As("");
    context->set_compression_algorithm(GRPC_COMPRESS_GZIP);
    EXPECT_FALSE(Send(context, method, grpc::ByteBuffer(slices.data(), slices.size())).ok());
    EXPECT_LT(PeakKibibytes() - idle, 1 << 20) << method;
    EXPECT_THAT(ben.ListModels(), IsOk());
  }
}

TEST_F(Guards, APromptHasALimit) {
  Start({{"max_message_bytes", 1 << 20}});
  constexpr int64_t kLongest = (1 << 20) / sizeof(int32_t);
  for (const int64_t tokens : {kLongest + 1, int64_t{2'000'000}}) {
    EXPECT_THAT(
        Send(As(kAnn), "rondo.v1.RondoService/Generate", LongReply(tokens).SerializeAsString()),
        IsRefused(Reason::kTooLarge, "a prompt's limit"));
  }
  // A prompt has no outputs, so it may be longer than an append.
  v1::GenerateRequest request = LongReply(SessionOf(kAnn, "lm").model().max_append_tokens + 1);
  request.set_max_tokens(1);
  v1::GenerateResponse response;
  const auto reply = stub_->Generate(As(kAnn), request);
  while (reply->Read(&response)) {
  }
  EXPECT_TRUE(reply->Finish().ok());
}

TEST_F(Guards, UnreadRepliesAreCancelled) {
  Start({{"transfer_stall_seconds", 0.2}, {"max_unsent_tokens", 8}});
  const auto stream = stub_->AppendStream(As(kAnn));
  ASSERT_TRUE(stream->Write(Prefill("a", 1000)));
  const auto reply = stub_->Generate(As(kAnn), LongReply(1));
  ASSERT_TRUE(Eventually([&] {
    return server_->Metric("rondo_refusals_total", {R"(reason="deadline_exceeded")"}) >= 2;
  }));

  for (v1::AppendResponse response; stream->Read(&response);) continue;
  EXPECT_EQ(stream->Finish().error_code(), grpc::CANCELLED);
  for (v1::GenerateResponse response; reply->Read(&response);) continue;
  EXPECT_EQ(reply->Finish().error_code(), grpc::CANCELLED);
  EXPECT_TRUE(Eventually([&] { return server_->Metric("rondo_generations") == 0; }));
}

TEST_F(Guards, StalledImportsLeaveRoomForAnotherIdentity) {
  Start({{"transfer_bytes", 1 << 20}});
  client::Session session = SessionOf(kBen, "m");
  ASSERT_THAT(session.Append({}), IsOk());

  const v1::ImportSessionRequest header = RawImportHeader("m", "stalled");
  v1::ImportSessionResponse response;
  std::vector<std::unique_ptr<grpc::ClientWriter<v1::ImportSessionRequest>>> imports;
  const auto refusals = [&] { return server_->Metric("rondo_refusals_total"); };
  while (refusals() == 0)
    imports.emplace_back(stub_->ImportSession(As(kAnn), &response))->Write(header);

  EXPECT_THAT(Send(As(kAnn), "rondo.v1.RondoService/ImportSession", header.SerializeAsString()),
              IsRefused(Reason::kOverloaded, "its half of transfer_bytes"));
  EXPECT_THAT(session.Export(), IsOk());
}

TEST_F(Guards, ARefusalIsLoggedWithFieldsAndACancelledGenerationIsNoRefusal) {
  Start({}, {{"--log-format", "json"}, {"--log-level", "debug"}});
  grpc::ClientContext* context = As(kAnn);
  const auto reply = stub_->Generate(context, LongReply(1));
  v1::GenerateResponse response;
  ASSERT_TRUE(reply->Read(&response));
  context->TryCancel();
  ASSERT_TRUE(Eventually([&] { return server_->Metric("rondo_generations") == 0; }));

  const client::Client ben = ClientOf(kBen);
  EXPECT_THAT(ben.GetSession("m", "a\"b"), IsRefused(Reason::kUnknownSession));
  const client::SessionAppend append{.model = "lm", .session = "c", .epoch = 1, .request_id = "1"};
  EXPECT_THAT(ben.Append({&append, 1}).front(), IsRefused(Reason::kUnknownSession));
  EXPECT_EQ(server_->Metric("rondo_refusals_total"), 2);
  EXPECT_THAT(
      server_->log(),
      AllOf(
          HasSubstr(R"("identity":"ben","model":"m","reason":"unknown_session","session":"a\"b")"),
          HasSubstr(R"("identity":"ben","model":"lm","reason":"unknown_session","session":"c")")));
}

TEST_F(Guards, SharedMemoryBelongsToOneIdentityUntilItsClientHasGone) {
  Start({}, {{"--shared-memory", kSwitch}});
  v1::RegisterRegionRequest region;
  region.set_system_key("/rondo-test-" + client::NewRequestId());
  std::optional<Descriptor> memory(
      shm_open(region.system_key().c_str(), O_RDWR | O_CREAT | O_EXCL, 0600));
  const auto register_as = [&](const char* token, const char* name) {
    region.set_name(name);
    return Send(As(token), "rondo.v1.RondoService/RegisterRegion", region.SerializeAsString());
  };
  EXPECT_THAT(register_as(kAnn, "first"), IsOk());
  EXPECT_THAT(register_as(kAnn, "second"), IsOk());
  EXPECT_THAT(register_as(kBen, "first"), IsRefused(Reason::kBadRequest, "another identity"));
  memory.reset();
  EXPECT_TRUE(Eventually([&] {
    absl::SleepFor(absl::Milliseconds(50));  // While a request has it open, it is not abandoned.
    return register_as(kBen, "first").ok();
  }));
  shm_unlink(region.system_key().c_str());
}

TEST_F(Guards, SilentConnectionsDoNotHoldUpAScrape) {
  Start();
  const std::vector<Descriptor> silent = ConnectSilently(server_->metrics_address(), 100);
  EXPECT_THAT(server_->Scrape(), HasSubstr("rondo_"));
  // The server keeps 32 connections, and closed the oldest for the scrape. The newest 31 are still
  // open, so the scrape did not wait for them to time out.
  for (const Descriptor& connection : std::span(silent).last(31)) {
    char byte = 0;
    EXPECT_EQ(recv(connection.get(), &byte, 1, MSG_DONTWAIT), -1);
  }
}

TEST_F(Guards, SilentConnectionsLeaveDescriptorsForClientsAndTheStateFolder) {
  const ReservedPort port;
  std::vector<std::string> arguments =
      ServerArguments({{"--config", WriteConfig(SmallConfig(), folder_.path())},
                       {"--listen", port.address()},
                       {"--state-dir", folder_ / "state"}});
  arguments.insert(arguments.begin(),
                   {"-c", R"(ulimit -n 256 && exec "$0" "$@")", BinaryFolder() / "rondo-server"});
  Process server("/bin/sh", arguments);
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(server.err(), "serving gRPC"); }));
  const client::Client client(port.address(), {.max_attempts = 1});
  client::Session session(client, client.ListModels().value().models.front(), "s");
  ASSERT_THAT(session.Append({}), IsOk());

  // The stream would end if the server dropped this client's connection.
  client::AppendStream stream(client);
  const client::SessionAppend append{.model = "m", .session = "t", .open = true, .request_id = "1"};
  ASSERT_THAT(stream.Send({&append, 1}).get().front(), IsOk());

  const std::vector<Descriptor> silent = ConnectSilently(port.address(), 300);
  EXPECT_THAT(Process("rondo", {"sessions", "--server", port.address()}).Wait(), Succeeds());
  EXPECT_THAT(client.SaveSession("m", "s", 0), IsOk());
  EXPECT_THAT(stream.Send({&append, 1}).get().front(), IsOk());
  char byte = 0;
  EXPECT_NE(recv(silent[290].get(), &byte, 1, MSG_DONTWAIT | MSG_PEEK), 0)
      << "a new connection was refused, or the client had to wait for the silent ones to time out";
}

// The config is missing, so that the server never listens, whatever it makes of the address.
TEST_F(Guards, AnOpenListenerBeyondLoopbackNeedsItsFlag) {
  Flags flags = {{"--listen", "0.0.0.0:0"}, {"--config", folder_ / "missing.json"}};
  EXPECT_THAT(Process("rondo-server", ServerArguments(flags)).Wait(),
              FailsWith("with no authentication", "--allow-unauthenticated"));
  flags["--allow-unauthenticated"] = kSwitch;
  EXPECT_THAT(Process("rondo-server", ServerArguments(flags)).Wait(),
              FailsWith("missing.json", "cannot be read"));
}

}  // namespace
}  // namespace rondo::test::guards
