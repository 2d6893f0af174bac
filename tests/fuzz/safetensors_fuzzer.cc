// Whatever the parser accepts lies within the file, and survives being written and read again.
#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "safetensors/header.h"
#include "tests/fuzz/fuzzer.h"

namespace rondo::fuzz {
namespace {

using safetensors::Contents;
using safetensors::ElementType;

std::string Format(const Contents& contents) {
  std::string file = safetensors::FormatHeader(contents.tensors, contents.metadata).value();
  for (const auto& [name, tensor] : contents.tensors) {
    file.append(reinterpret_cast<const char*>(tensor.data.data()), tensor.data.size());
  }
  return file;
}

void Check(std::span<const std::byte> file) {
  const absl::StatusOr<Contents> contents = safetensors::Parse(file);
  if (!contents.ok()) return;
  ++accepted;
  const std::string copy = Format(*contents);  // Reads every byte of every tensor.
  const Contents again = safetensors::Parse(std::as_bytes(std::span(copy))).value();
  Require(again.metadata == contents->metadata);
  Require(std::ranges::equal(again.tensors, contents->tensors, [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.dtype == b.second.dtype &&
           a.second.shape == b.second.shape && std::ranges::equal(a.second.data, b.second.data);
  }));
}

}  // namespace

std::vector<std::string> Seeds() {
  const std::span<const std::byte> data = std::as_bytes(std::span("0123456789abcde"));
  return {Format({{{"a", {DType::kFp32, {2, 2}, data}}}}),
          Format({{{"empty", {DType::kBf16, {0, 3}}},
                   {"ids", {ElementType::Int64(), {}, data.first(8)}},
                   {"packed", {*ElementType::Named("F6_E2M3"), {4}, data.first(3)}}},
                  {{"key", "value"}}})};
}

}  // namespace rondo::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  rondo::fuzz::Check(std::as_bytes(std::span(data, size)));
  return 0;
}
