#include "kernels/dtype.h"

#include <cstring>

#include "hwy/base.h"

namespace rondo {
namespace {

template <typename T>
float Load(const std::byte* data, int64_t index) {
  T element;
  hwy::CopyBytes<sizeof(T)>(data + index * sizeof(T), &element);
  return hwy::ConvertScalarTo<float>(element);
}

template <typename T>
void Store(float value, std::byte* data, int64_t index) {
  const T element = hwy::ConvertScalarTo<T>(value);
  hwy::CopyBytes<sizeof(T)>(&element, data + index * sizeof(T));
}

}  // namespace

std::string_view NameOf(DType dtype) {
  if (dtype == DType::kBf16) return "bf16";
  return dtype == DType::kFp16 ? "fp16" : "fp32";
}

float LoadElement(DType dtype, const std::byte* data, int64_t index) {
  if (dtype == DType::kBf16) return Load<hwy::bfloat16_t>(data, index);
  return dtype == DType::kFp16 ? Load<_Float16>(data, index) : Load<float>(data, index);
}

void StoreElement(DType dtype, float value, std::byte* data, int64_t index) {
  if (dtype == DType::kBf16) return Store<hwy::bfloat16_t>(value, data, index);
  dtype == DType::kFp16 ? Store<_Float16>(value, data, index) : Store<float>(value, data, index);
}

void ConvertElements(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
                     int64_t count) {
  if (from_dtype == to_dtype) {
    std::memcpy(to, from, count * SizeOf(to_dtype));
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    StoreElement(to_dtype, LoadElement(from_dtype, from, i), to, i);
}

}  // namespace rondo
