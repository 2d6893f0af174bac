#include "server/model/settings.h"

#include <cerrno>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "rapidjson/document.h"
#include "rapidjson/error/en.h"
#include "rapidjson/reader.h"

namespace rondo {
namespace {

// The index of a large mixture of experts has tens of megabytes.
constexpr uintmax_t kMaxFileBytes = 256 << 20;

// No list of settings is longer. Layers and stop ids are the longest.
constexpr size_t kMaxNumbers = 4096;

constexpr unsigned kParseFlags = rapidjson::kParseNanAndInfFlag | rapidjson::kParseIterativeFlag;

// A document takes many times the memory of its text. So a first pass, which keeps nothing, stops
// at one that is deeper or larger than any checkpoint's.
struct JsonBounds : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, JsonBounds> {
  static constexpr int kMaxDepth = 64;
  static constexpr int kMaxValues = 1 << 22;

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): RapidJSON dispatches statically.
  bool Default() { return ++values <= kMaxValues; }
  bool StartArray() { return ++depth <= kMaxDepth && Default(); }
  bool StartObject() { return StartArray(); }
  bool EndArray(rapidjson::SizeType /*elements*/) { return --depth >= 0; }
  bool EndObject(rapidjson::SizeType members) { return EndArray(members); }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  int depth = 0;
  int values = 0;
};

template <typename... Pieces>
absl::Status InvalidFile(const std::filesystem::path& path, const Pieces&... cause) {
  return absl::InvalidArgumentError(absl::StrCat(path.native(), ": ", cause...));
}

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

  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) return unreadable(error.value());
  if (size > kMaxFileBytes) return InvalidFile(path, "larger than ", kMaxFileBytes, " bytes");
  std::string text(size, '\0');
  if (!std::ifstream(path).read(text.data(), std::ssize(text))) return unreadable(errno);
  return Parse(text, path);
}

absl::StatusOr<Settings> Settings::Parse(const std::string& text,
                                         const std::filesystem::path& path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const char* json = text.c_str() + (text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);

  JsonBounds bounds;
  rapidjson::StringStream stream(json);
  const rapidjson::ParseResult result = rapidjson::Reader().Parse<kParseFlags>(stream, bounds);
  if (bounds.depth > JsonBounds::kMaxDepth) {
    return InvalidFile(path, "nested more than ", JsonBounds::kMaxDepth, " deep");
  }
  if (bounds.values > JsonBounds::kMaxValues) {
    return InvalidFile(path, "more than ", JsonBounds::kMaxValues, " values");
  }
  if (result.IsError()) {
    return InvalidFile(path, "not JSON at byte ", result.Offset(), ": ",
                       rapidjson::GetParseError_En(result.Code()));
  }

  const auto file = std::make_shared<File>();
  file->path = path;
  rapidjson::Document& document = file->document;
  if (!document.Parse<kParseFlags>(json).IsObject()) return InvalidFile(path, "not a JSON object");
  return Settings(file, &document);
}

const absl::Status& Settings::status() const { return file_->status; }

void Settings::Refuse(std::string_view key, std::string_view problem) const {
  // Both may quote the file, and the message goes to a terminal.
  const auto escape = [](std::string_view text) {
    return absl::StrReplaceAll(absl::CHexEscape(text), {{"\\'", "'"}});
  };
  file_->status.Update(InvalidFile(file_->path, "'", escape(key), "' ", escape(problem)));
}

const rapidjson::Value* Settings::Find(std::string_view key) const {
  const auto found =
      object_->FindMember(rapidjson::Value(rapidjson::StringRef(key.data(), key.size())));
  return found == object_->MemberEnd() || found->value.IsNull() ? nullptr : &found->value;
}

std::span<const rapidjson::Value> Settings::List(std::string_view key, size_t max_count) const {
  const rapidjson::Value* value = Find(key);
  if (value == nullptr) return {};
  if (!value->IsArray()) return {value, 1};
  if (value->Size() <= max_count) return {value->Begin(), value->End()};
  Refuse(key, absl::StrCat("has more than ", max_count, " entries"));
  return {};
}

bool Settings::empty() const { return object_->ObjectEmpty(); }

bool Settings::IsNull(std::string_view key) const {
  return !Has(key) &&
         object_->HasMember(rapidjson::Value(rapidjson::StringRef(key.data(), key.size())));
}

bool Settings::Has(std::string_view key) const { return Find(key) != nullptr; }

bool Settings::IsText(std::string_view key, std::string_view text) const {
  const rapidjson::Value* value = Find(key);
  return value != nullptr && value->IsString() && TextOf(*value) == text;
}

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
  std::vector<float> numbers;
  for (const rapidjson::Value& element : List(key, kMaxNumbers)) {
    const std::optional<float> number = NumberOf(element);
    if (!number) Refuse(key, "must hold only numbers");
    numbers.push_back(number.value_or(0));
  }
  return numbers;
}

std::vector<std::string> Settings::Texts(std::string_view key, size_t max_count) const {
  std::vector<std::string> texts;
  for (const rapidjson::Value& element : List(key, max_count)) {
    if (!element.IsString()) Refuse(key, "must hold only strings");
    texts.push_back(element.IsString() ? TextOf(element) : "");
  }
  return texts;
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

std::vector<Settings> Settings::Sections(std::string_view key, size_t max_count) const {
  std::vector<Settings> sections;
  for (const rapidjson::Value& element : List(key, max_count)) {
    if (element.IsObject()) {
      sections.push_back({file_, &element});
    } else {
      Refuse(key, "must hold only objects");
    }
  }
  return sections;
}

std::vector<Settings> Settings::SectionsByName(std::string_view key) const {
  if (!Has(key)) Refuse(key, "is missing");
  std::vector<Settings> sections;
  for (const auto& member : Section(key).object_->GetObject()) {
    if (member.value.IsObject()) {
      sections.push_back({file_, &member.value});
    } else {
      Refuse(key, "must hold only objects");
    }
  }
  return sections;
}

}  // namespace rondo
