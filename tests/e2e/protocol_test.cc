// What other gRPC clients can do and ours never does: reflection, malformed messages, slow reading.
#include <chrono>
#include <csignal>
#include <cstdint>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "client/connection.h"
#include "google/protobuf/empty.pb.h"
#include "google/protobuf/unknown_field_set.h"
#include "grpcpp/generic/generic_stub.h"
#include "tests/e2e/harness/authority.h"
#include "tests/e2e/harness/channel.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/raw_requests.h"
#include "tests/e2e/harness/raw_session.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using client::Reason;
using google::protobuf::Empty;
using testing::HasSubstr;

constexpr char kCheck[] = "/grpc.health.v1.Health/Check";
// Serialised HealthCheckResponse messages.
constexpr char kServing[] = "\x08\x01";
constexpr char kNotServing[] = "\x08\x02";
constexpr char kReflect[] = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
constexpr int kListServices = 7;

class Protocol : public testing::Test {
 protected:
  void Connect(const std::string& address) {
    channel_ = OpenNarrowChannel(address);
    stub_ = v1::RondoService::NewStub(channel_);
  }

  void SetUp() override { Connect(SharedServer().address()); }

  // Sends a message of one string field, and returns the bytes of the answer.
  absl::StatusOr<std::string> Call(const std::string& method, int field,
                                   const std::string& value) const {
    Empty request;
    Empty::GetReflection()->MutableUnknownFields(&request)->AddLengthDelimited(field, value);
    Empty response;
    grpc::ClientContext context;
    std::promise<grpc::Status> done;
    grpc::TemplatedGenericStub<Empty, Empty>(channel_).UnaryCall(
        &context, method, {}, &request, &response,
        [&](grpc::Status status) { done.set_value(std::move(status)); });
    absl::Status status = client::StatusOf(done.get_future().get(), context);
    if (!status.ok()) return status;
    return response.SerializeAsString();
  }

  absl::Status Import(const std::vector<v1::ImportSessionRequest>& parts) {
    grpc::ClientContext context;
    v1::ImportSessionResponse response;
    const auto writer = stub_->ImportSession(&context, &response);
    for (const v1::ImportSessionRequest& part : parts) writer->Write(part);
    writer->WritesDone();
    return client::StatusOf(writer->Finish(), context);
  }

  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<v1::RondoService::Stub> stub_;
};

TEST_F(Protocol, HealthKnowsTheServiceByName) {
  EXPECT_EQ(Call(kCheck, 1, "").value(), kServing);
  EXPECT_EQ(Call(kCheck, 1, "rondo.v1.RondoService").value(), kServing);
  EXPECT_TRUE(absl::IsNotFound(Call(kCheck, 1, "other.Service").status()));
}

TEST_F(Protocol, ReflectionDescribesBothServices) {
  constexpr int kFileContainingSymbol = 4;
  EXPECT_THAT(Call(kReflect, kListServices, "").value(), HasSubstr("rondo.v1.RondoService"));
  EXPECT_THAT(Call(kReflect, kFileContainingSymbol, "rondo.v1.RondoService").value(),
              HasSubstr("SessionAppend"));
  EXPECT_THAT(Call(kReflect, kFileContainingSymbol, "grpc.health.v1.Health").value(),
              HasSubstr("HealthCheckRequest"));
}

TEST_F(Protocol, UnparsableMessageLeavesTheServerUp) {
  EXPECT_FALSE(Call("/rondo.v1.RondoService/Append", 1, "\xff\xff\xff").ok());
  EXPECT_THAT(SharedServer().NewSession("kda-fp32").Append({}), IsOk());
}

TEST_F(Protocol, UnknownDataTypesAreRefused) {
  for (const int dtype : {0, 99}) {
    v1::AppendRequest request;
    v1::SessionAppend& append = *request.add_appends();
    append.set_model("diagonal-fp32");
    append.set_session("unknown dtype");
    append.set_open(true);
    append.set_request_id("1");
    for (const char* name : {"g", "m"}) {
      v1::Tensor& input = *append.add_inputs();
      input.set_name(name);
      input.set_dtype(static_cast<v1::DataType>(dtype));
      input.add_shape(0);
      input.add_shape(32);
    }
    grpc::ClientContext context;
    v1::AppendResponse response;
    ASSERT_TRUE(stub_->Append(&context, request, &response).ok());
    EXPECT_EQ(response.results().at(0).error().reason(), v1::REASON_BAD_TENSOR);
    EXPECT_THAT(response.results().at(0).error().message(), HasSubstr("has dtype"));
  }
}

TEST_F(Protocol, AStreamAnswersWhenItsSecondResponseIsReadyBeforeItsFirst) {
  constexpr int kTokens = 2000;
  const v1::AppendRequest slow = RawPrefill("mamba2", client::NewRequestId(), kTokens);

  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(30));
  const auto stream = stub_->AppendStream(&context);
  ASSERT_TRUE(stream->Write(slow) && stream->Write({}));
  v1::AppendResponse response;
  ASSERT_TRUE(stream->Read(&response));
  EXPECT_EQ(response.results(0).position(), kTokens);
  ASSERT_TRUE(stream->Read(&response));
  EXPECT_EQ(response.results_size(), 0);
  stream->WritesDone();
  EXPECT_TRUE(stream->Finish().ok());
}

TEST_F(Protocol, ImportIsOneHeaderThenData) {
  const v1::ImportSessionRequest header = RawImportHeader("diagonal-fp32", "parts");
  const std::string file = RawSession(SharedServer(), "diagonal-fp32").Export().second;
  v1::ImportSessionRequest start;
  v1::ImportSessionRequest rest;
  start.set_data(file.substr(0, 5));
  rest.set_data(file.substr(5));

  EXPECT_THAT(Import({}), IsRefused(Reason::kBadRequest, "header"));
  EXPECT_THAT(Import({start, header, rest}), IsRefused(Reason::kBadRequest, "header"));
  EXPECT_THAT(Import({header, start, header, rest}), IsRefused(Reason::kBadRequest, "header"));
  EXPECT_THAT(Import({header, start}), IsRefused(Reason::kBadSnapshot));
  EXPECT_THAT(SharedServer().client().GetSession("diagonal-fp32", "parts"),
              IsRefused(Reason::kUnknownSession));
  EXPECT_THAT(Import({header, start, rest}), IsOk());
  EXPECT_THAT(Import({header, start, rest}), IsOk()) << "a retry";
}

TEST_F(Protocol, ListSessionsHonoursPageSizeAndChecksPageToken) {
  const RawSession first(SharedServer(), "gdn-fp32");
  const RawSession second(SharedServer(), "gdn-fp32");
  v1::ListSessionsRequest request;
  request.set_page_size(1);
  v1::ListSessionsResponse page;
  grpc::ClientContext context;
  ASSERT_TRUE(stub_->ListSessions(&context, request, &page).ok());
  EXPECT_EQ(page.sessions_size(), 1);

  constexpr char kList[] = "/rondo.v1.RondoService/ListSessions";
  constexpr int kPageToken = v1::ListSessionsRequest::kPageTokenFieldNumber;
  EXPECT_THAT(Call(kList, kPageToken, page.next_page_token()), IsOk());
  EXPECT_THAT(Call(kList, kPageToken, "\xff"), IsRefused(Reason::kBadRequest, "page_token"));
}

TEST_F(Protocol, AGenerationWaitsForItsReaderAndEndsWithTheServer) {
  TestServer server({.checkpoints = {{"mamba2", SmallCheckpoint()}},
                     .limits = {{"max_unsent_tokens", 8}, {"shutdown_grace_seconds", 50}}});
  Connect(server.address());
  const v1::GenerateRequest request = RawLongGeneration("mamba2", "s", /*prompt_tokens=*/1);
  grpc::ClientContext context;
  const auto reader = stub_->Generate(&context, request);
  v1::GenerateResponse response;
  ASSERT_TRUE(reader->Read(&response));
  int64_t received = response.token_ids_size();

  // Running generations share their batches. So if this one does not advance while another draws
  // 100 tokens, it is paused.
  const auto position = [&] {
    return server.client().GetSession("mamba2", request.session()).value().position;
  };
  int64_t paused_at = 0;
  const auto paused = [&] {
    paused_at = position();
    EXPECT_THAT(server.NewSession("mamba2")
                    .Generate(std::vector{1}, {.max_tokens = 100, .ignore_eos = true})
                    .status,
                IsOk());
    return position() == paused_at;
  };
  ASSERT_TRUE(Eventually(paused));
  ASSERT_LT(paused_at, request.max_tokens());
  EXPECT_EQ(server.Metric("rondo_generations"), 1);
  const client::SessionAppend append{.model = "mamba2",
                                     .session = request.session(),
                                     .epoch = response.epoch(),
                                     .position = paused_at,
                                     .request_id = "a"};
  EXPECT_THAT(server.client().Append({&append, 1}).front(), IsRefused(Reason::kGenerating));
  while (received < paused_at + 100) {
    ASSERT_TRUE(reader->Read(&response));
    received += response.token_ids_size();
  }

  ASSERT_TRUE(Eventually(paused));
  kill(server.pid(), SIGTERM);
  while (reader->Read(&response)) received += response.token_ids_size();
  const absl::Status status = client::StatusOf(reader->Finish(), context);
  EXPECT_THAT(status, IsRefused(Reason::kShuttingDown));
  EXPECT_EQ(client::PositionOf(status), 1 + received);
}

TEST_F(Protocol, ProbesFailWhileTheServerStops) {
  const TestServer server(SmallConfig({{"shutdown_grace_seconds", 50}}), Device::kCpu,
                          {{"--health-listen", "127.0.0.1:0"}});
  // An unfinished import holds the server in its grace period.
  Connect(server.address());
  grpc::ClientContext context;
  v1::ImportSessionResponse response;
  const auto writer = stub_->ImportSession(&context, &response);
  ASSERT_TRUE(writer->Write(RawImportHeader("m", "parts")));
  ASSERT_TRUE(Eventually([&] { return server.Metric("rondo_transfer_used_bytes") > 0; }));

  kill(server.pid(), SIGTERM);
  Connect(server.health_address());
  EXPECT_TRUE(Eventually([&] { return Call(kCheck, 1, "").value() != kServing; }));
  writer->WritesDone();
  EXPECT_FALSE(writer->Finish().ok());
}

TEST_F(Protocol, AHealthWatchReportsTheStop) {
  using grpc::internal::RpcMethod;
  TestServer server(SmallConfig());
  Connect(server.address());
  grpc::ClientContext context;
  const grpc::Slice nothing("");
  const std::unique_ptr<grpc::ClientReader<grpc::ByteBuffer>> watch(
      grpc::internal::ClientReaderFactory<grpc::ByteBuffer>::Create(
          channel_.get(), RpcMethod("/grpc.health.v1.Health/Watch", RpcMethod::SERVER_STREAMING),
          &context, grpc::ByteBuffer(&nothing, 1)));
  const auto next = [&] {
    grpc::ByteBuffer bytes;
    grpc::Slice slice;
    const bool read = watch->Read(&bytes) && bytes.DumpToSingleSlice(&slice).ok();
    return read ? std::string(slice.begin(), slice.end()) : "ended";
  };
  EXPECT_EQ(next(), kServing);
  server.Stop();
  EXPECT_EQ(next(), kNotServing);
  EXPECT_EQ(next(), "ended");
}

TEST_F(Protocol, TheHealthPortIsPlaintextAndServesNothingElse) {
  Authority authority;
  const Authority::Issued issued = authority.Issue("server");
  TestServer server(SmallConfig(), Device::kCpu,
                    {{"--health-listen", "127.0.0.1:0"},
                     {"--tls-cert", issued.certificate},
                     {"--tls-key", issued.key},
                     {"--tls-client-ca", authority.certificate()}});
  Connect(server.health_address());
  EXPECT_EQ(Call(kCheck, 1, "rondo.v1.RondoService").value(), kServing);
  EXPECT_TRUE(absl::IsUnimplemented(Call("/rondo.v1.RondoService/ListModels", 1, "").status()));
  EXPECT_TRUE(absl::IsUnimplemented(Call(kReflect, kListServices, "").status()));
}

}  // namespace
}  // namespace rondo::test
