// A look at a message's structure, before it is parsed.
#pragma once

#include <cstdint>

#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"

namespace rondo {

// Calls `visit` with the number of each field that has a length, and with the stream confined to
// it. It stops quietly at malformed bytes, where the parser will stop too.
template <typename Visit>
void ForEachSubmessage(google::protobuf::io::CodedInputStream& stream, Visit visit) {
  using google::protobuf::internal::WireFormatLite;
  while (const uint32_t tag = stream.ReadTag()) {
    if (WireFormatLite::GetTagWireType(tag) != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (!WireFormatLite::SkipField(&stream, tag)) return;
      continue;
    }
    int length = 0;
    if (!stream.ReadVarintSizeAsInt(&length)) return;
    const auto outer = stream.PushLimit(length);
    visit(WireFormatLite::GetTagFieldNumber(tag));
    if (!stream.Skip(stream.BytesUntilLimit())) return;
    stream.PopLimit(outer);
  }
}

}  // namespace rondo
