#include "server/config/key_reader.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "server/base/refusal.h"
#include "utf8_validity.h"

namespace rondo {

const google::protobuf::FieldDescriptor* KeyReader::Field(std::string_view key) const {
  return object_.GetDescriptor()->FindFieldByName(key);
}

bool KeyReader::Has(std::string_view key) const {
  const google::protobuf::FieldDescriptor* field = Field(key);
  return field->is_repeated() ? object_.GetReflection()->FieldSize(object_, field) > 0
                              : object_.GetReflection()->HasField(object_, field);
}

template <typename T>
void KeyReader::Accept(std::string_view key, T given, T min, T max, T& value) {
  if (given >= min && given <= max) {
    value = given;
  } else {
    Fail(key, "must be from ", min, " to ", max, ", not ", given);
  }
}

void KeyReader::ReadInteger(std::string_view key, int64_t min, int64_t max, int64_t& value) {
  if (!Has(key)) return;
  Accept(key, object_.GetReflection()->GetInt64(object_, Field(key)), min, max, value);
}

void KeyReader::ReadNumber(std::string_view key, double min, double max, double& value) {
  if (!Has(key)) return;
  Accept(key, object_.GetReflection()->GetDouble(object_, Field(key)), min, max, value);
}

size_t KeyReader::ReadChoice(std::string_view key, std::span<const std::string_view> names) {
  const std::string given = object_.GetReflection()->GetString(object_, Field(key));
  const auto found = std::ranges::find(names, given);
  if (found != names.end()) return found - names.begin();
  Fail(key, Has(key) ? absl::StrCat("is ", Quote(given)) : "is missing", ", but must be one of ",
       absl::StrJoin(names, ", "));
  return 0;
}

std::string KeyReader::ReadName(std::string_view key) {
  constexpr size_t kMaxBytes = 128;
  std::string name = object_.GetReflection()->GetString(object_, Field(key));
  if (name.empty() || name.size() > kMaxBytes || std::ranges::any_of(name, absl::ascii_iscntrl)) {
    Fail(key, "must be 1 to ", kMaxBytes, " bytes, with no control characters");
  }
  // No client could parse a list of models that had such a name.
  if (!utf8_range::IsStructurallyValid(name)) Fail(key, "must be UTF-8");
  return name;
}

void KeyReader::Require(std::string_view key) {
  if (!Has(key)) Fail(key, "is missing");
}

void KeyReader::Forbid(std::initializer_list<std::string_view> keys, std::string_view user) {
  for (const std::string_view key : keys) {
    if (Has(key)) Fail(key, "does not apply to ", user);
  }
}

}  // namespace rondo
