#include "server/store/session_file.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/segment.h"
#include "server/store/record_codec.h"

namespace rondo {
namespace {

constexpr char kModelKey[] = "rondo.model";
constexpr char kOwnerKey[] = "rondo.owner";
constexpr char kSessionKey[] = "rondo.session";
constexpr char kEraKey[] = "rondo.era";
constexpr char kDraftTokensKey[] = "rondo.draft_tokens";
constexpr char kRecordKey[] = "rondo.record";
constexpr char kSealedChecksumKey[] = "rondo.sealed_checksum";

// JSON holds only UTF-8, so names are written with C's escapes.
std::string Unescape(std::string_view text) {
  std::string bytes;
  return absl::CUnescape(text, &bytes) ? bytes : std::string();
}

absl::Status NotASession() { return absl::DataLossError("the snapshot is not of a saved session"); }

}  // namespace

int FindStoredModel(std::span<const StoredModel> models, std::string_view name,
                    std::string_view fingerprint) {
  const auto found = std::ranges::find_if(models, [&](const StoredModel& model) {
    return model.name == name && model.fingerprint == fingerprint;
  });
  return found == models.end() ? SessionKey::kNoModel : static_cast<int>(found - models.begin());
}

StoredModel ReadStoredModel(const safetensors::Metadata& metadata) {
  return {.name = Unescape(ValueOf(metadata, kModelKey)),
          .fingerprint = std::string(ValueOf(metadata, kFingerprintKey))};
}

SessionKey ReadStoredKey(const safetensors::Metadata& metadata, int model) {
  return {.model = model,
          .id = Unescape(ValueOf(metadata, kSessionKey)),
          .owner = Unescape(ValueOf(metadata, kOwnerKey))};
}

SnapshotEncoder EncodeSession(const StoredModel& model, const SessionHeader& header,
                              std::span<const std::byte> state) {
  const SessionFile& file = header.file;
  safetensors::Metadata metadata = {{kModelKey, absl::CEscape(model.name)},
                                    {kOwnerKey, absl::CEscape(file.key.owner)},
                                    {kSessionKey, absl::CEscape(file.key.id)},
                                    {kEraKey, header.era},
                                    {kDraftTokensKey, absl::StrCat(file.draft_tokens)},
                                    {kRecordKey, absl::Base64Escape(EncodeRecord(file.record))}};
  if (header.sealed_pages > 0) metadata[kSealedChecksumKey] = HexOf(header.sealed_checksum);
  return {model.Layout(file.draft_tokens),
          {.position = Number(file.position), .first_page = header.sealed_pages},
          state,
          std::move(metadata)};
}

absl::StatusOr<SessionHeader> DecodeSessionHeader(const StoredModel& model, int index,
                                                  const safetensors::Header& header) {
  const safetensors::Metadata& metadata = header.metadata;
  ABSL_RETURN_IF_ERROR(CheckSnapshotMetadata(model.Layout(0), metadata));
  SessionFile file{.key = ReadStoredKey(metadata, index)};
  std::string record;
  if (!absl::SimpleAtoi(ValueOf(metadata, kDraftTokensKey), &file.draft_tokens) ||
      file.draft_tokens < 0 || file.draft_tokens > kMaxDecodeTokens ||
      !absl::Base64Unescape(ValueOf(metadata, kRecordKey), &record)) {
    return NotASession();
  }
  ABSL_ASSIGN_OR_RETURN(file.record, DecodeRecord(record));
  if (file.draft_tokens > 0 && !HasDrafts(model.program)) {
    return absl::FailedPreconditionError(
        "the session has a draft, but its model now has no drafts; turn them on to get it back");
  }

  const SnapshotLayout layout = model.Layout(file.draft_tokens);
  const absl::StatusOr<SnapshotExtent> extent = CheckSnapshotHeader(layout, header);
  if (!extent.ok()) return absl::DataLossError(extent.status().message());
  file.position = Position{extent->position};
  uint64_t sealed_checksum = 0;
  if (std::cmp_less(extent->position, file.draft_tokens) ||
      extent->first_page != layout.PagesAt(extent->position).sealed ||
      (extent->first_page > 0 &&
       !absl::SimpleHexAtoi(ValueOf(metadata, kSealedChecksumKey), &sealed_checksum))) {
    return NotASession();
  }
  return SessionHeader{.file = std::move(file),
                       .era = std::string(ValueOf(metadata, kEraKey)),
                       .sealed_pages = extent->first_page,
                       .sealed_checksum = sealed_checksum,
                       .page_dtype = PageDTypeOf(header)};
}

}  // namespace rondo
