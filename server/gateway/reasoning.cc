#include "server/gateway/reasoning.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace rondo::gateway {
namespace {

constexpr std::string_view kOpen = "<think>";
constexpr std::string_view kClose = "</think>";

// SMG's structural tag for a forced call starts with free text, which only excludes the markers of
// a call. That text could run on past the reasoning, as an answer that never comes to the call. So
// this makes it end with kClose. It gives nothing for a tag of any other form.
std::optional<std::string> CloseLeadingText(std::string_view tag) {
  constexpr std::string_view kSequence = R"({"format":{"type":"sequence","elements":[)";
  constexpr std::string_view kTextStart = R"({"type":"any_text","excludes":[)";
  constexpr std::string_view kTextEnd = "]},";
  if (!tag.starts_with(absl::StrCat(kSequence, kTextStart))) return std::nullopt;
  tag.remove_prefix(kSequence.size());
  const size_t end = tag.find(kTextEnd);
  if (end == std::string_view::npos) return std::nullopt;
  const std::string_view text = tag.substr(0, end + kTextEnd.size());
  return absl::StrCat(kSequence, R"({"type":"tag","begin":"","content":)", text, R"("end":")",
                      kClose, R"("},{"type":"regex","pattern":"[ \\n]{0,4}"},)",
                      tag.substr(text.size()));
}

}  // namespace

bool OpensReasoning(const TokenTable& tokens, std::span<const uint32_t> prompt) {
  constexpr size_t kTailTokens = 16;  // Enough even if each has one byte.
  std::string tail;
  for (const uint32_t id : prompt.last(std::min(prompt.size(), kTailTokens))) {
    if (id < tokens.bytes().size()) tail += tokens.bytes()[id];
  }
  return absl::StripTrailingAsciiWhitespace(tail).ends_with(kOpen);
}

void StartAfterReasoning(v1::Grammar& grammar) {
  if (std::optional<std::string> closed = CloseLeadingText(grammar.structural_tag())) {
    grammar.set_structural_tag(*std::move(closed));
  }
  // A structural tag that names the end of the reasoning constrains the reasoning too.
  if (!absl::StrContains(grammar.structural_tag(), kClose)) grammar.set_after(kClose);
}

}  // namespace rondo::gateway
