// What other gRPC clients can send and ours never does: reflection, and malformed messages.
#include <future>
#include <string>
#include <vector>

#include "client/connection.h"
#include "google/protobuf/empty.pb.h"
#include "google/protobuf/unknown_field_set.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using client::Reason;
using google::protobuf::Empty;
using testing::HasSubstr;

class Protocol : public testing::Test {
 protected:
  static std::shared_ptr<grpc::Channel> Connect() {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    return grpc::CreateCustomChannel(SharedServer().address(), grpc::InsecureChannelCredentials(),
                                     arguments);
  }

  // Sends a message of one string field, and returns the bytes of the answer.
  absl::StatusOr<std::string> Call(const std::string& method, int field,
                                   const std::string& value) const {
    Empty request;
    Empty::GetReflection()->MutableUnknownFields(&request)->AddLengthDelimited(field, value);
    Empty response;
    grpc::ClientContext context;
    std::promise<grpc::Status> done;
    grpc::TemplatedGenericStub<Empty, Empty>(connection_.channel)
        .UnaryCall(&context, method, {}, &request, &response,
                   [&](grpc::Status status) { done.set_value(std::move(status)); });
    absl::Status status = client::StatusOf(done.get_future().get(), context);
    if (!status.ok()) return status;
    return response.SerializeAsString();
  }

  absl::Status Import(const std::vector<v1::ImportSessionRequest>& parts) {
    grpc::ClientContext context;
    v1::ImportSessionResponse response;
    const auto writer = connection_.stub.ImportSession(&context, &response);
    for (const v1::ImportSessionRequest& part : parts) writer->Write(part);
    writer->WritesDone();
    return client::StatusOf(writer->Finish(), context);
  }

  client::Connection connection_{Connect()};
};

TEST_F(Protocol, HealthKnowsTheServiceByName) {
  constexpr char kCheck[] = "/grpc.health.v1.Health/Check";
  constexpr char kServing[] = "\x08\x01";
  EXPECT_EQ(Call(kCheck, 1, "").value(), kServing);
  EXPECT_EQ(Call(kCheck, 1, "rondo.v1.RondoService").value(), kServing);
  EXPECT_TRUE(absl::IsNotFound(Call(kCheck, 1, "other.Service").status()));
}

TEST_F(Protocol, ReflectionDescribesBothServices) {
  constexpr char kReflect[] = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
  constexpr int kFileContainingSymbol = 4;
  constexpr int kListServices = 7;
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
    ASSERT_TRUE(connection_.stub.Append(&context, request, &response).ok());
    EXPECT_EQ(response.results().at(0).error().reason(), v1::REASON_BAD_TENSOR);
  }
}

TEST_F(Protocol, ImportIsOneHeaderThenData) {
  v1::ImportSessionRequest header;
  header.mutable_header()->set_model("diagonal-fp32");
  header.mutable_header()->set_session("parts");
  header.mutable_header()->set_request_id("1");
  header.mutable_header()->mutable_state()->add_shape(32);
  v1::ImportSessionRequest half;
  half.set_data(std::string(64, '\0'));

  EXPECT_THAT(Import({}), IsRefused(Reason::kBadRequest, "header"));
  EXPECT_THAT(Import({half, header, half}), IsRefused(Reason::kBadRequest, "header"));
  EXPECT_THAT(Import({header, half, header, half}), IsRefused(Reason::kBadRequest, "header"));
  EXPECT_THAT(Import({header, half}), IsRefused(Reason::kBadTensor));
  EXPECT_THAT(SharedServer().client().GetSession("diagonal-fp32", "parts"),
              IsRefused(Reason::kUnknownSession));
  EXPECT_THAT(Import({header, half, half}), IsOk());
  EXPECT_THAT(Import({header, half, half}), IsOk()) << "a retry";
}

}  // namespace
}  // namespace rondo::test
