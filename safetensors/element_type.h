#pragma once

#include <optional>
#include <string_view>

#include "kernels/dtype.h"

namespace rondo::safetensors {

// Any dtype of the format. Rondo computes with three of them, which a DType converts to.
class ElementType {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): every DType is one.
  ElementType(DType dtype = DType::kFp32);

  static ElementType Fp8() { return {"F8_E4M3", 8}; }
  static ElementType Int32() { return {"I32", 32}; }
  static ElementType Int64() { return {"I64", 64}; }
  static std::optional<ElementType> Named(std::string_view name);

  // As the format spells it, for example "F8_E4M3".
  std::string_view name() const { return name_; }
  int bits() const { return bits_; }

  // Nothing unless it is BF16, F16 or F32.
  std::optional<DType> AsDType() const;

  bool operator==(const ElementType&) const = default;

 private:
  constexpr ElementType(std::string_view name, int bits) : name_(name), bits_(bits) {}

  std::string_view name_;
  int bits_;
};

}  // namespace rondo::safetensors
