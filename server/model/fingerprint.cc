#include "server/model/fingerprint.h"

#include <xxhash.h>

#include <bit>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "server/base/checksum.h"

namespace rondo {
namespace {

std::string HashOf(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return HexOf(hash.high64) + HexOf(hash.low64);
}

}  // namespace

void Fingerprint::AddSetting(std::string_view name, float value) {
  entries_[std::string(name)] = absl::StrCat(absl::Hex(std::bit_cast<uint32_t>(value)));
}

void Fingerprint::AddTensor(std::string_view name, DType dtype, std::span<const std::byte> data) {
  AddTensor(name, NameOf(dtype), data);
}

void Fingerprint::AddTensor(std::string_view name, std::string_view format,
                            std::span<const std::byte> data) {
  entries_[std::string(name)] = absl::StrCat(format, " ", HashOf(data));
}

void Fingerprint::AddSpec(const OperatorSpec& spec) {
  entries_["family"] = NameOf(spec.family);
  entries_["state"] = absl::StrCat(spec.key_heads, " ", spec.value_heads, " ", spec.key_dim, " ",
                                   spec.value_dim, " ", spec.width);
  entries_["gate"] = NameOf(spec.gate);
  AddSetting("q_scale", spec.q_scale);
  AddSetting("lower_bound", spec.lower_bound);
  AddSetting("beta_scale", spec.beta_scale);
  AddSetting("dt_min", spec.dt_min);
  AddSetting("dt_max", spec.dt_max);
  // Only where they apply, since stored states carry fingerprints that were made without them.
  if (spec.beta_as_given) AddSetting("beta_as_given", 1);
  if (IsTrapezoidal(spec.family)) {
    entries_["trapezoid"] = absl::StrCat(spec.angles, " ", spec.mimo_rank);
    AddSetting("min_rate", spec.min_rate);
  }
}

std::string Fingerprint::Digest() const {
  std::string text;
  for (const auto& [name, value] : entries_) absl::StrAppend(&text, name, "=", value, "\n");
  return HashOf(std::as_bytes(std::span(text)));
}

}  // namespace rondo
