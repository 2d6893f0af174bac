#include "server/rpc/parse.h"

#include <tuple>
#include <utility>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "grpcpp/impl/proto_utils.h"
#include "server/rpc/wire_fields.h"

namespace rondo {
namespace {

// Takes the fields of a message from `budget`, skipping their data. False as soon as the budget is
// overdrawn or the bytes are malformed. No request's type contains itself, which bounds the depth.
// NOLINTNEXTLINE(misc-no-recursion)
bool SpendFields(const google::protobuf::Descriptor& type,
                 google::protobuf::io::CodedInputStream& stream, int64_t& budget) {
  using Field = google::protobuf::FieldDescriptor;

  while (const uint32_t tag = stream.ReadTag()) {
    if (--budget < 0) return false;
    const std::optional<WireField> found = ReadWireField(stream, tag);
    if (!found) return false;
    if (!found->length) continue;
    const int length = *found->length;
    if (length > stream.BytesUntilLimit()) return false;

    const Field* field = type.FindFieldByNumber(found->number);
    if (field != nullptr && field->message_type() != nullptr) {
      const auto outer = stream.PushLimit(length);
      if (!SpendFields(*field->message_type(), stream, budget)) return false;
      stream.PopLimit(outer);
      continue;
    }
    if (field != nullptr &&
        (field->type() == Field::TYPE_INT64 || field->type() == Field::TYPE_UINT64)) {
      budget -= length;
    }
    if (budget < 0 || !stream.Skip(length)) return false;
  }
  return stream.ConsumedEntireMessage();
}

}  // namespace

std::optional<Refusal> CheckMessageSize(const MessageLimits& limits,
                                        const grpc::ByteBuffer& bytes) {
  if (!bytes.Valid()) return Refuse(Reason::kBadRequest, "the call has no message");
  if (std::cmp_less_equal(bytes.Length(), limits.bytes)) return std::nullopt;
  return Refuse(Reason::kTooLarge, "the message has ", bytes.Length(), " bytes, more than ",
                limits.name, " (", limits.bytes, ")");
}

std::optional<Refusal> ParseRequest(const MessageLimits& limits, grpc::ByteBuffer& bytes,
                                    google::protobuf::Message& request) {
  if (auto refusal = CheckMessageSize(limits, bytes)) return refusal;
  const google::protobuf::Descriptor& type = *request.GetDescriptor();
  bool well_formed = true;
  if (std::cmp_greater(bytes.Length(), limits.fields)) {  // A shorter one cannot have too many.
    grpc::ProtoBufferReader reader(&bytes);
    google::protobuf::io::CodedInputStream stream(&reader);
    std::ignore = stream.PushLimit(static_cast<int>(bytes.Length()));
    int64_t budget = limits.fields;
    well_formed = SpendFields(type, stream, budget);
    if (budget < 0) {
      return Refuse(Reason::kTooLarge, "the message has more than ", limits.fields,
                    " fields and dimensions");
    }
  }
  if (well_formed &&
      grpc::SerializationTraits<google::protobuf::Message>::Deserialize(&bytes, &request).ok()) {
    return std::nullopt;
  }
  return Refuse(Reason::kBadRequest, "the message is not a valid ", type.name(),
                ", or has a string that is not UTF-8");
}

}  // namespace rondo
