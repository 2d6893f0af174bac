#include "server/config/identities.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/json/json.h"
#include "rondo/v1/config.pb.h"
#include "server/base/small_file.h"
#include "server/config/key_reader.h"

namespace rondo {
namespace {

constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 1024;

// What the entries so far have taken.
struct Taken {
  absl::flat_hash_set<std::string_view> names;
  absl::flat_hash_set<std::string_view> tokens;
};

absl::StatusOr<Identity> ReadIdentity(const v1::IdentityConfig& config, Taken& taken) {
  KeyReader keys(config);
  Identity identity{.name = keys.ReadName("name"),
                    .tokens = {config.tokens().begin(), config.tokens().end()}};
  if (!taken.names.insert(config.name()).second) keys.Fail("name", "is an earlier identity's");
  for (const std::string& token : config.tokens()) {
    if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
        !std::ranges::all_of(token, absl::ascii_isgraph)) {
      keys.Fail("tokens", "must each be ", kMinTokenBytes, " to ", kMaxTokenBytes,
                " printable ASCII characters, with no spaces");
    }
    if (!taken.tokens.insert(token).second) keys.Fail("tokens", "repeats an earlier token");
  }
  keys.ReadInteger("max_sessions", 0, kMaxConfigCount, identity.quota.max_sessions);
  keys.ReadInteger("max_state_bytes", 0, kMaxConfigBytes, identity.quota.max_state_bytes);
  if (!keys.status().ok()) return keys.status();
  return identity;
}

// "line N: ", from the parser's "near LINE:COLUMN". The rest of its message quotes the text, which
// may be a token.
std::string LineOf(const absl::Status& parse_error) {
  constexpr std::string_view kNear = "near ";
  std::string message(parse_error.message());
  absl::RemoveExtraAsciiWhitespace(&message);  // Protobuf pads its messages at random.
  const size_t found = message.find(kNear);
  if (found == std::string::npos) return "";
  message.erase(0, found + kNear.size());
  return absl::StrCat("line ", message.substr(0, message.find_first_not_of("0123456789")), ": ");
}

absl::StatusOr<std::vector<Identity>> ReadIdentities(const std::filesystem::path& path) {
  const absl::StatusOr<std::string> json = ReadSmallFile(path);
  if (!json.ok()) return json.status();
  v1::Identities file;
  const absl::Status parsed = google::protobuf::json::JsonStringToMessage(*json, &file);
  if (!parsed.ok()) {
    return Invalid(LineOf(parsed),
                   R"(is not JSON of the form {"identities": [{"name": "...", "tokens": ["..."], )",
                   R"("max_sessions": N, "max_state_bytes": N}]})");
  }
  if (file.identities().empty()) return Invalid("identities must list at least one identity");

  std::vector<Identity> identities;
  Taken taken;
  for (const v1::IdentityConfig& entry : file.identities()) {
    absl::StatusOr<Identity> identity = ReadIdentity(entry, taken);
    if (!identity.ok()) {
      return Invalid("identities[", identities.size(), "]: ", identity.status().message());
    }
    identities.push_back(*std::move(identity));
  }
  return identities;
}

}  // namespace

absl::StatusOr<std::vector<Identity>> LoadIdentities(const std::filesystem::path& path) {
  absl::StatusOr<std::vector<Identity>> identities = ReadIdentities(path);
  if (!identities.ok()) return Invalid(path.string(), ": ", identities.status().message());
  return identities;
}

}  // namespace rondo
