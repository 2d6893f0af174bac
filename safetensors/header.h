// The start of a safetensors file: a 64-bit length, then that much JSON describing the data.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "safetensors/safetensors.h"

namespace rondo::safetensors {

struct Contents {
  Tensors tensors;
  Metadata metadata;
};

// Accepts any bytes. The tensors point into `file`.
absl::StatusOr<Contents> Parse(std::span<const std::byte> file);

// The bytes that go before the tensors' data, which must follow in the order of the map.
absl::StatusOr<std::string> FormatHeader(const Tensors& tensors, const Metadata& metadata);

}  // namespace rondo::safetensors
