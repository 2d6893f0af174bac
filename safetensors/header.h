// The start of a safetensors file: a 64-bit length, then that much JSON describing the data. The
// parsers accept any bytes, and their errors are INVALID_ARGUMENT.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "safetensors/element_type.h"
#include "safetensors/safetensors.h"

namespace rondo::safetensors {

inline constexpr int64_t kLengthBytes = sizeof(uint64_t);
inline constexpr int64_t kMaxJsonBytes = 100'000'000;  // The format's own limit.

// A tensor, and where it lies in the data that follows the header.
struct Entry {
  ElementType dtype;
  std::vector<int64_t> shape;
  int64_t offset = 0;
  int64_t bytes = 0;
};

// Its entries cover the data exactly, with no gap or overlap.
struct Header {
  std::map<std::string, Entry, std::less<>> entries;
  Metadata metadata;
  int64_t data_bytes = 0;
};

// The size of the whole header, from a prefix of the file that has at least kLengthBytes.
absl::StatusOr<int64_t> ParseHeaderSize(std::span<const std::byte> prefix,
                                        int64_t max_json_bytes = kMaxJsonBytes);

// From a prefix of the file that has at least the whole header.
absl::StatusOr<Header> ParseHeader(std::span<const std::byte> prefix);

// The bytes that go before the data. Requires entries whose sizes match their shapes.
std::string FormatHeader(const Header& header);

// The same for tensors whose data will follow in the order of the map. It checks their sizes.
absl::StatusOr<std::string> FormatHeader(const Tensors& tensors, const Metadata& metadata);

struct Contents {
  Tensors tensors;
  Metadata metadata;
};

// A whole file. The tensors point into it.
absl::StatusOr<Contents> Parse(std::span<const std::byte> file);

}  // namespace rondo::safetensors
