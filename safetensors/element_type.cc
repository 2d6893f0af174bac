#include "safetensors/element_type.h"

#include <algorithm>
#include <array>
#include <cstddef>

namespace rondo::safetensors {
namespace {

// In the order of DType.
constexpr std::array<std::string_view, 3> kDTypeNames = {"BF16", "F16", "F32"};

}  // namespace

ElementType::ElementType(DType dtype)
    : ElementType(kDTypeNames[static_cast<size_t>(dtype)], 8 * SizeOf(dtype)) {}

std::optional<ElementType> ElementType::Named(std::string_view name) {
  static constexpr ElementType kAll[] = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},
      {"I8", 8},      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
      {"F8_E8M0", 8}, {"U16", 16},    {"I16", 16},    {"F16", 16},        {"BF16", 16},
      {"U32", 32},    {"I32", 32},    {"F32", 32},    {"U64", 64},        {"I64", 64},
      {"F64", 64},    {"C64", 64}};
  const auto* const found = std::ranges::find(kAll, name, &ElementType::name);
  if (found == std::end(kAll)) return std::nullopt;
  return *found;
}

std::optional<DType> ElementType::AsDType() const {
  const auto* const found = std::ranges::find(kDTypeNames, name_);
  if (found == kDTypeNames.end()) return std::nullopt;
  return static_cast<DType>(found - kDTypeNames.begin());
}

}  // namespace rondo::safetensors
