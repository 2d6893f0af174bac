#include "server/rpc/reflection_service.h"

#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "server/rpc/append_codec.h"
#include "server/rpc/guarded_service.h"

namespace rondo {
namespace {

namespace reflection = grpc::reflection::v1;
using google::protobuf::FileDescriptor;

// The file, and then all that it imports.
void WriteFiles(const FileDescriptor& first, reflection::FileDescriptorResponse& response) {
  std::vector<const FileDescriptor*> files = {&first};
  for (size_t next = 0; next < files.size(); ++next) {
    const FileDescriptor& file = *files[next];
    google::protobuf::FileDescriptorProto proto;
    file.CopyTo(&proto);
    response.add_file_descriptor_proto(proto.SerializeAsString());
    for (int index = 0; index < file.dependency_count(); ++index) {
      const FileDescriptor* imported = file.dependency(index);
      if (!absl::c_linear_search(files, imported)) files.push_back(imported);
    }
  }
}

reflection::ServerReflectionResponse Reflect(const reflection::ServerReflectionRequest& request) {
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  reflection::ServerReflectionResponse response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;

  const FileDescriptor* file = nullptr;
  if (request.has_file_by_filename()) file = pool.FindFileByName(request.file_by_filename());
  if (request.has_file_containing_symbol()) {
    file = pool.FindFileContainingSymbol(request.file_containing_symbol());
  }
  if (file != nullptr) {
    WriteFiles(*file, *response.mutable_file_descriptor_response());
  } else if (request.has_list_services()) {
    for (const char* name :
         {"rondo.v1.RondoService", "inference.GRPCInferenceService", "vllm.grpc.engine.VllmEngine",
          "grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection"}) {
      response.mutable_list_services_response()->add_service()->set_name(name);
    }
  } else if (request.has_all_extension_numbers_of_type()) {  // No message here has any.
    response.mutable_all_extension_numbers_response()->set_base_type_name(
        request.all_extension_numbers_of_type());
  } else {
    response.mutable_error_response()->set_error_code(grpc::StatusCode::NOT_FOUND);
    response.mutable_error_response()->set_error_message("no such file, symbol or extension");
  }
  return response;
}

// Answers one request at a time.
class ReflectionReactor final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  explicit ReflectionReactor(Call call) : call_(std::move(call)) { StartRead(&bytes_); }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return Finish(grpc::Status::OK);
    reflection::ServerReflectionRequest request;
    if (auto refusal = ParseRequest({}, bytes_, request)) {
      bytes_.Clear();
      return Finish(call_.Conclude({.refusal = std::move(refusal)}));
    }
    response_ = Encode(Reflect(request));
    StartWrite(&response_);
  }

  void OnWriteDone(bool ok) override { ok ? StartRead(&bytes_) : Finish(grpc::Status::CANCELLED); }
  void OnDone() override { delete this; }

  const Call call_;
  grpc::ByteBuffer bytes_;
  grpc::ByteBuffer response_;
};

class ReflectionService final : public GuardedService {
 public:
  ReflectionService(std::string_view version, Environment& environment, const Access& access)
      : GuardedService(absl::StrCat("grpc.reflection.", version, ".ServerReflection"), environment,
                       access) {
    AddBidiStream(
        "ServerReflectionInfo",
        [](const Call& call) -> grpc::ServerBidiReactor<Bytes, Bytes>* {
          return new ReflectionReactor(call);
        },
        Callers::kAnyone);
  }
};

}  // namespace

std::unique_ptr<HostedService> MakeReflectionService(std::string_view version,
                                                     Environment& environment,
                                                     const Access& access) {
  return std::make_unique<ReflectionService>(version, environment, access);
}

}  // namespace rondo
