#include "server/store/session_file.h"

#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/segment.h"

namespace rondo {
namespace {

constexpr char kModelKey[] = "rondo.model";
constexpr char kOwnerKey[] = "rondo.owner";
constexpr char kSessionKey[] = "rondo.session";
constexpr char kEraKey[] = "rondo.era";
constexpr char kDraftTokensKey[] = "rondo.draft_tokens";
constexpr char kRecordKey[] = "rondo.record";

// JSON holds only UTF-8, so names are written with C's escapes.
std::string Unescape(std::string_view text) {
  std::string bytes;
  return absl::CUnescape(text, &bytes) ? bytes : std::string();
}

}  // namespace

std::string EncodeSessionHeader(const StoredModel& model, const SavedSession& session,
                                const std::string& era, std::span<const std::byte> state) {
  return EncodeSnapshotHeader(model.Layout(session.draft_tokens), session.position, state,
                              {{kModelKey, absl::CEscape(model.name)},
                               {kOwnerKey, absl::CEscape(session.name.owner)},
                               {kSessionKey, absl::CEscape(session.name.id)},
                               {kEraKey, era},
                               {kDraftTokensKey, absl::StrCat(session.draft_tokens)},
                               {kRecordKey, absl::Base64Escape(session.record)}});
}

SessionLabel ReadSessionLabel(const safetensors::Metadata& metadata) {
  return {.model = Unescape(ValueOf(metadata, kModelKey)),
          .fingerprint = std::string(ValueOf(metadata, kFingerprintKey)),
          .owner = Unescape(ValueOf(metadata, kOwnerKey)),
          .id = Unescape(ValueOf(metadata, kSessionKey)),
          .era = std::string(ValueOf(metadata, kEraKey))};
}

absl::StatusOr<SavedSession> DecodeSessionHeader(const StoredModel& model, int index,
                                                 const safetensors::Header& header) {
  const safetensors::Metadata& metadata = header.metadata;
  ABSL_RETURN_IF_ERROR(CheckSnapshotMetadata(metadata));
  SessionLabel label = ReadSessionLabel(metadata);
  SavedSession session{.name = {index, std::move(label.owner), std::move(label.id)}};
  if (!absl::SimpleAtoi(ValueOf(metadata, kDraftTokensKey), &session.draft_tokens) ||
      session.draft_tokens < 0 || session.draft_tokens > kMaxDecodeTokens ||
      !absl::Base64Unescape(ValueOf(metadata, kRecordKey), &session.record)) {
    return absl::DataLossError("the snapshot is not of a saved session");
  }
  if (session.draft_tokens > 0 && !HasDrafts(model.program)) {
    return absl::FailedPreconditionError(
        "the session has a draft, but its model now has no drafts");
  }
  ABSL_ASSIGN_OR_RETURN(session.position,
                        CheckSnapshotHeader(model.Layout(session.draft_tokens), header));
  return session;
}

}  // namespace rondo
