// The number formats of inputs and outputs. Recurrent state and parameters are always fp32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace rondo {

enum class DType { kBf16, kFp16, kFp32 };

constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kFp32 ? 4 : 2; }

// "bf16", "fp16" or "fp32".
std::string_view NameOf(DType dtype);

// One element of an array that need not be aligned. Storing rounds to nearest, ties to even.
float LoadElement(DType dtype, const std::byte* data, int64_t index);
void StoreElement(DType dtype, float value, std::byte* data, int64_t index);

void ConvertElements(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
                     int64_t count);

}  // namespace rondo
