// The streaming decoder gives one answer however its input is cut, and agrees with the parser of
// whole files. A saved session's header and record are read safely even when the checksum is right.
#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "server/engine/record_codec.h"
#include "server/store/session_file.h"
#include "server/store/snapshot.h"
#include "tests/fuzz/fuzzer.h"

namespace rondo::fuzz {
namespace {

using State = std::vector<std::byte>;

// A draft gives this model's state a second tensor.
const StoredModel kModel = {"m", "f00d", Operator{{.family = Family::kDiagonal, .width = 6}}};
constexpr int kDraftTokens = 2;
const SnapshotLayout kLayout = kModel.Layout(kDraftTokens);
const State kState(StateBytes(kModel.program, kDraftTokens), std::byte{'s'});

absl::StatusOr<uint64_t> Decode(std::span<const std::byte> file, size_t piece_bytes, State& state) {
  SnapshotDecoder decoder(kLayout, state);
  for (size_t at = 0; at < file.size(); at += piece_bytes) {
    ABSL_RETURN_IF_ERROR(decoder.Feed(file.subspan(at, std::min(piece_bytes, file.size() - at))));
  }
  return decoder.Finish();
}

void CheckDecoder(std::span<const std::byte> file) {
  State whole = kState;
  State pieces = kState;
  const absl::StatusOr<uint64_t> position = Decode(file, file.size(), whole);
  Require(position == Decode(file, 1 + file.size() % 13, pieces));
  if (!position.ok()) {
    Require(position.status().message().size() < 2000);
    Require(std::ranges::all_of(position.status().message(), absl::ascii_isprint));
    return;
  }
  ++accepted;
  safetensors::Tensors tensors = safetensors::Parse(file).value().tensors;
  State expected;
  for (const auto& [name, shape] : kLayout.tensors) {
    expected.insert(expected.end(), tensors[name].data.begin(), tensors[name].data.end());
  }
  Require(whole == expected && pieces == expected);
}

void CheckSessionHeader(std::span<const std::byte> file) {
  const absl::StatusOr<safetensors::Header> header = ParseSnapshotHeader(file);
  if (!header.ok()) return;
  const std::string resealed = EncodeSnapshotHeader(kLayout, 7, kState, header->metadata);
  const absl::StatusOr<SavedSession> session = DecodeSessionHeader(
      kModel, 0, ParseSnapshotHeader(std::as_bytes(std::span(resealed))).value());
  Require(!session.ok() || session->draft_tokens == kDraftTokens);
}

void CheckRecord(std::string_view bytes) {
  const std::optional<SessionRecord> record = DecodeRecord(bytes);
  if (!record) return;
  ++accepted;
  Require(EncodeRecord(*record) == bytes);
}

}  // namespace

std::vector<std::string> Seeds() {
  const std::string data(kState.size(), 's');
  const std::string snapshot = EncodeSnapshotHeader(kLayout, 7, kState);
  const std::string record =
      EncodeRecord({.opening_request = "open",
                    .first_epoch = Epoch{5},
                    .epoch = Epoch{6},
                    .recent_commits = {1, 2},
                    .generation = Generation{.request_id = "generate", .tokens = {{3, -1}}}});
  const SavedSession session = {{0, "owner", "\n\xff"}, 7, kDraftTokens, record};

  safetensors::Header bare = ParseSnapshotHeader(std::as_bytes(std::span(snapshot))).value();
  bare.metadata.clear();
  for (auto& [name, entry] : bare.entries) {
    entry.offset = bare.data_bytes - entry.offset - entry.bytes;
  }
  return {snapshot + data, EncodeSessionHeader(kModel, session, "era", kState) + data,
          FormatHeader(bare) + data, record};
}

}  // namespace rondo::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::span<const std::byte> file = std::as_bytes(std::span(data, size));
  rondo::fuzz::CheckDecoder(file);
  rondo::fuzz::CheckSessionHeader(file);
  rondo::fuzz::CheckRecord({reinterpret_cast<const char*>(data), size});
  return 0;
}
