#include "server/text/grammar/schema_keywords.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "rapidjson/document.h"
#include "rapidjson/error/en.h"

namespace rondo {
namespace {

constexpr std::string_view kUnenforcedKeywords[] = {
    "not",         "if",      "dependencies", "dependentRequired", "dependentSchemas",
    "uniqueItems", "contains"};
// Their values map the user's own names, which may be anything, to schemas.
constexpr std::string_view kNamingKeywords[] = {"properties", "patternProperties", "$defs",
                                                "definitions"};
// Their values are data.
constexpr std::string_view kDataKeywords[] = {"const", "enum", "default", "example", "examples"};

}  // namespace

absl::Status CheckSchemaKeywords(std::string_view json) {
  rapidjson::Document root;
  root.Parse<rapidjson::kParseIterativeFlag>(json.data(), json.size());
  // xgrammar would take some such texts, as it ignores whatever follows the first value.
  if (root.HasParseError()) {
    return absl::InvalidArgumentError(
        absl::StrCat("it is not JSON at byte ", root.GetErrorOffset(), ": ",
                     rapidjson::GetParseError_En(root.GetParseError())));
  }

  std::vector<const rapidjson::Value*> unvisited = {&root};
  while (!unvisited.empty()) {
    const rapidjson::Value& schema = *unvisited.back();
    unvisited.pop_back();
    if (schema.IsArray()) {
      for (const auto& element : schema.GetArray()) unvisited.push_back(&element);
    }
    if (!schema.IsObject()) continue;
    for (const auto& [name, value] : schema.GetObject()) {
      const std::string_view keyword(name.GetString(), name.GetStringLength());
      if (std::ranges::count(kUnenforcedKeywords, keyword) > 0 && !value.IsFalse()) {
        return absl::InvalidArgumentError(
            absl::StrCat("the keyword '", keyword, "' cannot be enforced"));
      }
      if (std::ranges::count(kNamingKeywords, keyword) > 0 && value.IsObject()) {
        for (const auto& named : value.GetObject()) unvisited.push_back(&named.value);
      } else if (std::ranges::count(kDataKeywords, keyword) == 0) {
        unvisited.push_back(&value);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace rondo
