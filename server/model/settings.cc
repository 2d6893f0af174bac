#include "server/model/settings.h"

#include <cerrno>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <span>
#include <system_error>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "rapidjson/document.h"
#include "rapidjson/error/en.h"

namespace rondo {
namespace {

// The index of a large mixture of experts has tens of megabytes.
constexpr uintmax_t kMaxFileBytes = 256 << 20;

std::string TextOf(const rapidjson::Value& value) {
  return {value.GetString(), value.GetStringLength()};
}

// transformers 5 writes infinity as {"__float__": "Infinity"}.
std::optional<float> NumberOf(const rapidjson::Value& value) {
  if (value.IsNumber()) return value.GetFloat();
  if (!value.IsObject()) return std::nullopt;
  const auto tag = value.FindMember("__float__");
  float number = 0;
  if (tag == value.MemberEnd() || !tag->value.IsString() ||
      !absl::SimpleAtof(TextOf(tag->value), &number)) {
    return std::nullopt;
  }
  return number;
}

}  // namespace

struct Settings::File {
  std::filesystem::path path;
  rapidjson::Document document;
  absl::Status status;
};

Settings::Settings(std::shared_ptr<File> file, const rapidjson::Value* object)
    : file_(std::move(file)), object_(object) {}

absl::StatusOr<Settings> Settings::Read(const std::filesystem::path& path) {
  const auto unreadable = [&](int error) {
    return absl::ErrnoToStatus(error, absl::StrCat("cannot read ", path.native()));
  };
  const auto invalid = [&](const auto&... cause) {
    return absl::InvalidArgumentError(absl::StrCat(path.native(), ": ", cause...));
  };

  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) return unreadable(error.value());
  if (size > kMaxFileBytes) return invalid("larger than ", kMaxFileBytes, " bytes");
  std::string text(size, '\0');
  if (!std::ifstream(path).read(text.data(), std::ssize(text))) return unreadable(errno);

  const auto file = std::make_shared<File>();
  file->path = path;
  rapidjson::Document& document = file->document;
  document.Parse<rapidjson::kParseNanAndInfFlag | rapidjson::kParseIterativeFlag>(text.c_str());
  if (document.HasParseError()) {
    return invalid("not JSON at byte ", document.GetErrorOffset(), ": ",
                   rapidjson::GetParseError_En(document.GetParseError()));
  }
  if (!document.IsObject()) return invalid("not a JSON object");
  return Settings(file, &document);
}

const absl::Status& Settings::status() const { return file_->status; }

void Settings::Refuse(std::string_view key, std::string_view problem) const {
  file_->status.Update(
      absl::InvalidArgumentError(absl::StrCat(file_->path.native(), ": '", key, "' ", problem)));
}

const rapidjson::Value* Settings::Find(std::string_view key) const {
  const auto found =
      object_->FindMember(rapidjson::Value(rapidjson::StringRef(key.data(), key.size())));
  return found == object_->MemberEnd() || found->value.IsNull() ? nullptr : &found->value;
}

bool Settings::Has(std::string_view key) const { return Find(key) != nullptr; }

std::string_view Settings::Either(std::string_view key, std::string_view other) const {
  return Has(key) ? key : other;
}

int Settings::Size(std::string_view key, int max, std::optional<int> fallback) const {
  const rapidjson::Value* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && value->IsInt() && value->GetInt() >= 1 && value->GetInt() <= max) {
    return value->GetInt();
  }
  Refuse(key, value == nullptr ? "is missing" : absl::StrCat("must be an integer from 1 to ", max));
  return 1;
}

std::string Settings::Text(std::string_view key, std::optional<std::string> fallback) const {
  const rapidjson::Value* value = Find(key);
  if (value == nullptr && fallback) return *std::move(fallback);
  if (value != nullptr && value->IsString()) return TextOf(*value);
  Refuse(key, value == nullptr ? "is missing" : "must be a string");
  return "";
}

float Settings::Number(std::string_view key, float fallback) const {
  const rapidjson::Value* value = Find(key);
  if (value == nullptr) return fallback;
  const std::optional<float> number = NumberOf(*value);
  if (number && std::isfinite(*number)) return *number;
  Refuse(key, "must be a finite number");
  return fallback;
}

bool Settings::Flag(std::string_view key, bool fallback) const {
  const rapidjson::Value* value = Find(key);
  if (value == nullptr) return fallback;
  if (!value->IsBool()) Refuse(key, "must be true or false");
  return value->IsTrue();
}

std::vector<float> Settings::Numbers(std::string_view key) const {
  const rapidjson::Value* value = Find(key);
  if (value == nullptr) return {};
  const std::span<const rapidjson::Value> elements =
      value->IsArray() ? std::span(value->Begin(), value->End()) : std::span(value, 1);
  std::vector<float> numbers;
  for (const rapidjson::Value& element : elements) {
    const std::optional<float> number = NumberOf(element);
    if (!number) Refuse(key, "must hold only numbers");
    numbers.push_back(number.value_or(0));
  }
  return numbers;
}

std::map<std::string, std::string, std::less<>> Settings::TextsByName(std::string_view key) const {
  const rapidjson::Value* value = Find(key);
  if (value == nullptr || !value->IsObject()) {
    Refuse(key, "must be an object");
    return {};
  }
  std::map<std::string, std::string, std::less<>> texts;
  for (const auto& member : value->GetObject()) {
    if (member.value.IsString()) {
      texts.emplace(TextOf(member.name), TextOf(member.value));
    } else {
      Refuse(TextOf(member.name), "must be a string");
    }
  }
  return texts;
}

Settings Settings::Section(std::string_view key) const {
  const rapidjson::Value* value = Find(key);
  if (value != nullptr && value->IsObject()) return {file_, value};
  if (value != nullptr) Refuse(key, "must be an object");
  return *this;
}

}  // namespace rondo
