#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "kernels/operator.h"

namespace rondo {

// A digest of a model's weights and of the settings that change its mathematics. A state means the
// same to any model with the same digest, wherever and in whatever dtype it runs.
//
// Snapshots store it, so what a model adds, and under which names, can never change. The order of
// adding does not matter. It guards against mistakes, not against forgery.
class Fingerprint {
 public:
  void AddSetting(std::string_view name, float value);
  void RemoveSetting(const std::string& name) { entries_.erase(name); }
  void AddTensor(std::string_view name, DType dtype, std::span<const std::byte> data);
  // For a tensor in a format that is not a DType, such as FP8.
  void AddTensor(std::string_view name, std::string_view format, std::span<const std::byte> data);
  // Adds the operator's settings, except `dtype` and `drafts`.
  void AddSpec(const OperatorSpec& spec);
  void Merge(Fingerprint other) { entries_.merge(other.entries_); }

  // XXH3-128, in hex, of the lines "NAME=VALUE\n" in the order of their names.
  std::string Digest() const;

 private:
  std::map<std::string, std::string, std::less<>> entries_;
};

}  // namespace rondo
