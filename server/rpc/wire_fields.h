// Walks the fields of a serialised message without parsing it, so that limits can be checked first.
// https://protobuf.dev/programming-guides/encoding/ gives the format.
#pragma once

#include <cstdint>
#include <optional>

#include "google/protobuf/io/coded_stream.h"

namespace rondo {

struct WireField {
  int number = 0;
  // Set for a string, a packed list or a submessage, whose bytes are next in the stream.
  std::optional<int> length;
};

// Reads what follows `tag`: a field's length, or else the number that is its value. Nothing if the
// bytes are malformed. A group's start and end count as fields, and so does each field inside it.
inline std::optional<WireField> ReadWireField(google::protobuf::io::CodedInputStream& stream,
                                              uint32_t tag) {
  enum WireType { kVarint, kFixed64, kLengthDelimited, kGroupStart, kGroupEnd, kFixed32 };
  constexpr int kTypeBits = 3;

  const uint32_t type = tag % (1U << kTypeBits);
  WireField field{.number = static_cast<int>(tag >> kTypeBits)};
  bool valid = type == kGroupStart || type == kGroupEnd;
  if (uint64_t skipped = 0; type == kVarint) valid = stream.ReadVarint64(&skipped);
  if (type == kFixed64) valid = stream.Skip(sizeof(uint64_t));
  if (type == kFixed32) valid = stream.Skip(sizeof(uint32_t));
  if (type == kLengthDelimited) valid = stream.ReadVarintSizeAsInt(&field.length.emplace());
  return valid ? std::optional(field) : std::nullopt;
}

// Calls `visit` with the number of each field that has a length, and with the stream confined to
// it. It stops quietly at malformed bytes, where the parser will stop too.
template <typename Visit>
void ForEachSubmessage(google::protobuf::io::CodedInputStream& stream, Visit visit) {
  while (const uint32_t tag = stream.ReadTag()) {
    const std::optional<WireField> field = ReadWireField(stream, tag);
    if (!field) return;
    if (!field->length) continue;
    const auto outer = stream.PushLimit(*field->length);
    visit(field->number);
    if (!stream.Skip(stream.BytesUntilLimit())) return;
    stream.PopLimit(outer);
  }
}

}  // namespace rondo
