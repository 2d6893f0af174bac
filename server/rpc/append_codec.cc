#include "server/rpc/append_codec.h"

#include <cstdint>
#include <tuple>

#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "grpcpp/impl/proto_utils.h"
#include "server/rpc/validation.h"

namespace rondo {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

struct Counts {
  int64_t appends = 0;
  int64_t tensors = 0;
};

// Calls `visit` with the stream confined to each submessage in `field`. It stops quietly at
// malformed bytes, where the parser will stop too.
template <typename Visit>
void ForEachSubmessage(CodedInputStream& stream, int field, Visit visit) {
  const uint32_t wanted = WireFormatLite::MakeTag(field, WireFormatLite::WIRETYPE_LENGTH_DELIMITED);
  while (const uint32_t tag = stream.ReadTag()) {
    if (tag != wanted) {
      if (!WireFormatLite::SkipField(&stream, tag)) return;
      continue;
    }
    int length = 0;
    if (!stream.ReadVarintSizeAsInt(&length)) return;
    const CodedInputStream::Limit outer = stream.PushLimit(length);
    visit();
    if (!stream.Skip(stream.BytesUntilLimit())) return;
    stream.PopLimit(outer);
  }
}

// An empty submessage takes two bytes on the wire and about a hundred once parsed, so a limit on a
// message's size is not by itself a limit on memory. Counting skips the data without reading it.
Counts CountSubmessages(grpc::ByteBuffer& bytes) {
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream stream(&reader);
  Counts counts;
  ForEachSubmessage(stream, v1::AppendRequest::kAppendsFieldNumber, [&] {
    ++counts.appends;
    ForEachSubmessage(stream, v1::SessionAppend::kInputsFieldNumber, [&] { ++counts.tensors; });
  });
  return counts;
}

}  // namespace

std::optional<Refusal> Decode(const Limits& limits, grpc::ByteBuffer& bytes,
                              v1::AppendRequest& request) {
  if (!bytes.Valid()) return Refuse(Reason::kBadRequest, "the call has no message");
  if (auto refusal = CheckMessageSize(limits, bytes.Length())) return refusal;

  constexpr int64_t kTensorsPerAppend = 16;  // More than any model takes.
  const Counts counts = CountSubmessages(bytes);
  if (counts.appends > limits.max_appends_per_message ||
      counts.tensors > limits.max_appends_per_message * kTensorsPerAppend) {
    return Refuse(Reason::kTooLarge, "the message has ", counts.appends, " appends and ",
                  counts.tensors, " tensors, more than max_appends_per_message (",
                  limits.max_appends_per_message, ") allows");
  }
  if (!grpc::SerializationTraits<v1::AppendRequest>::Deserialize(&bytes, &request).ok()) {
    return Refuse(Reason::kBadRequest,
                  "the message is not an AppendRequest, or has a string that is not UTF-8");
  }
  return std::nullopt;
}

grpc::ByteBuffer Encode(const v1::AppendResponse& response) {
  grpc::Slice slice(response.ByteSizeLong());
  std::ignore = response.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return {&slice, 1};
}

}  // namespace rondo
