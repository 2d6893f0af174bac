#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/message.h"

namespace rondo {

// Sums and products of values within these bounds stay far from overflow.
inline constexpr int64_t kMaxConfigBytes = int64_t{1} << 48;
inline constexpr int64_t kMaxConfigCount = 1 << 30;

template <typename... Pieces>
absl::Status Invalid(const Pieces&... message) {
  return absl::InvalidArgumentError(absl::StrCat(message...));
}

// Reads the keys of one object of the config by name, so that an error can always name its key. It
// keeps the first error and lets the caller go on, so a run of reads needs one check at its end.
// Every `key` must be a field of the message, of the type that is asked for.
class KeyReader {
 public:
  explicit KeyReader(const google::protobuf::Message& object) : object_(object) {}

  bool Has(std::string_view key) const;

  // These leave `value` alone if the key is absent or wrong. Bounds are inclusive.
  void ReadInteger(std::string_view key, int64_t min, int64_t max, int64_t& value);
  void ReadNumber(std::string_view key, double min, double max, double& value);

  // The index in `names` of the key's value, or 0 after an error. The key is required.
  size_t ReadChoice(std::string_view key, std::span<const std::string_view> names);

  // Likewise, for an enum whose values count from 0 to `last`.
  template <typename Enum>
  Enum ReadEnum(std::string_view key, Enum last) {
    std::vector<std::string_view> names;
    for (int value = 0; value <= static_cast<int>(last); ++value) {
      names.push_back(NameOf(static_cast<Enum>(value)));
    }
    return static_cast<Enum>(ReadChoice(key, names));
  }

  // Text that is fit for a log line and a metric's label. The key is required.
  std::string ReadName(std::string_view key);

  void Require(std::string_view key);

  // Fails if any of the keys is present. `user` is what has no use for them.
  void Forbid(std::initializer_list<std::string_view> keys, std::string_view user);

  template <typename... Pieces>
  void Fail(std::string_view key, const Pieces&... problem) {
    status_.Update(Invalid(key, " ", problem...));
  }

  const absl::Status& status() const { return status_; }

 private:
  const google::protobuf::FieldDescriptor* Field(std::string_view key) const;

  template <typename T>
  void Accept(std::string_view key, T given, T min, T max, T& value);

  const google::protobuf::Message& object_;
  absl::Status status_;
};

}  // namespace rondo
