#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "rapidjson/fwd.h"

namespace rondo {

// An object in one of a checkpoint's JSON files, in Python's dialect, which has Infinity and NaN.
// A key whose value is null counts as absent.
//
// A getter that meets a bad value notes the error and gives a harmless one, so that a caller can
// read all that it needs and then look at status() once. Copies and sections share that status.
class Settings {
 public:
  static absl::StatusOr<Settings> Read(const std::filesystem::path& path);
  // Errors name the `path`, which is not opened.
  static absl::StatusOr<Settings> Parse(const std::string& text, const std::filesystem::path& path);

  // The first error.
  const absl::Status& status() const;
  void Refuse(std::string_view key, std::string_view problem) const;

  bool empty() const;
  bool Has(std::string_view key) const;
  // For the few keys whose null means something else than their absence.
  bool IsNull(std::string_view key) const;
  // Whether the value is this very string. Any other value is no error.
  bool IsText(std::string_view key, std::string_view text) const;
  // For a setting that has been renamed: `key` if that is present, and otherwise `other`.
  std::string_view Either(std::string_view key, std::string_view other) const;

  // Without a fallback, the key must be present.
  int Size(std::string_view key, int max, std::optional<int> fallback = std::nullopt) const;
  std::string Text(std::string_view key, std::optional<std::string> fallback = std::nullopt) const;
  float Number(std::string_view key, float fallback) const;
  bool Flag(std::string_view key, bool fallback) const;
  // A lone number is a list of one, and an absent key an empty list.
  std::vector<float> Numbers(std::string_view key) const;
  std::vector<std::string> Texts(std::string_view key, size_t max_count) const;
  std::map<std::string, std::string, std::less<>> TextsByName(std::string_view key) const;

  // The object under `key`, or this one if there is none.
  Settings Section(std::string_view key) const;
  // The objects under `key`, listed as Numbers are.
  std::vector<Settings> Sections(std::string_view key, size_t max_count) const;
  // The objects that the object under `key` holds, whatever their names.
  std::vector<Settings> SectionsByName(std::string_view key) const;

 private:
  struct File;

  Settings(std::shared_ptr<File> file, const rapidjson::Value* object);

  const rapidjson::Value* Find(std::string_view key) const;
  std::span<const rapidjson::Value> List(std::string_view key, size_t max_count) const;

  std::shared_ptr<File> file_;
  const rapidjson::Value* object_;
};

}  // namespace rondo
