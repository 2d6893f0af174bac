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
#include "kernels/page.h"
#include "server/store/record_codec.h"
#include "server/store/session_file.h"
#include "server/store/snapshot_decoder.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/store/paged_program.h"

namespace rondo::fuzz {
namespace {

using State = std::vector<std::byte>;

constexpr int kDraftTokens = 2;  // A draft gives a state a second tensor.

// No real head is so narrow, but it keeps a page short.
const StoredModel kModels[] = {
    {"m", "f00d", Operator{{.family = Family::kDiagonal, .width = 6}}},
    {"m", "beef", test::PagedProgram(DType::kBf16, {{.key_heads = 1, .head_dim = 1}})}};

State StateOf(const StoredModel& model) {
  return State(StateBytes(model.program, kDraftTokens), std::byte{'s'});
}

struct Decoded {
  bool operator==(const Decoded&) const = default;

  uint64_t position = 0;
  State state;
  std::vector<State> pages;
};

absl::StatusOr<Decoded> Decode(const StoredModel& model, std::span<const std::byte> file,
                               size_t piece_bytes) {
  const SnapshotLayout layout = model.Layout(kDraftTokens);
  Decoded decoded{.state = StateOf(model)};
  SnapshotDecoder decoder(layout, decoded.state);
  for (size_t at = 0; at < file.size(); at += piece_bytes) {
    std::span<const std::byte> unread = file.subspan(at, std::min(piece_bytes, file.size() - at));
    ABSL_RETURN_IF_ERROR(decoder.Feed(unread));
    while (!unread.empty()) {
      decoder.GiveRoom(decoded.pages.emplace_back(layout.pages.bytes()).data());
      ABSL_RETURN_IF_ERROR(decoder.Feed(unread));
    }
  }
  ABSL_RETURN_IF_ERROR(decoder.Finish());
  decoded.position = *decoder.position();
  return decoded;
}

void CheckDecoder(const StoredModel& model, std::span<const std::byte> file) {
  const absl::StatusOr<Decoded> whole = Decode(model, file, file.size());
  Require(whole == Decode(model, file, 1 + file.size() % 13));
  if (!whole.ok()) {
    Require(whole.status().message().size() < 2000);
    Require(std::ranges::all_of(whole.status().message(), absl::ascii_isprint));
    return;
  }
  ++accepted;
  const SnapshotLayout layout = model.Layout(kDraftTokens);
  safetensors::Tensors tensors = safetensors::Parse(file).value().tensors;
  State expected;
  for (const auto& [name, shape, in_ring] : layout.tensors) {
    expected.insert(expected.end(), tensors[name].data.begin(), tensors[name].data.end());
  }
  Require(whole->state == expected);
  Require(std::ssize(whole->pages) == (layout.pages.empty() ? 0 : PagesFor(whole->position)));
}

void CheckSessionHeader(const StoredModel& model, std::span<const std::byte> file) {
  const absl::StatusOr<safetensors::Header> header = ParseSnapshotHeader(file);
  if (!header.ok()) return;
  const SnapshotEncoder checksummed(model.Layout(kDraftTokens), {7}, StateOf(model),
                                    header->metadata);
  const absl::StatusOr<SessionHeader> session = DecodeSessionHeader(
      model, 0, ParseSnapshotHeader(std::as_bytes(std::span(checksummed.header()))).value());
  Require(!session.ok() || session->file.draft_tokens == kDraftTokens);
}

void CheckRecord(std::string_view bytes) {
  const absl::StatusOr<SessionRecord> record = DecodeRecord(bytes);
  if (!record.ok()) return;
  ++accepted;
  const std::string written = EncodeRecord(*record);
  Require(EncodeRecord(DecodeRecord(written).value()) == written);
}

// The snapshot of a state at position 7, which has one page.
std::string WholeFile(const StoredModel& model, SnapshotEncoder encoder) {
  std::string page(model.Layout(0).pages.bytes(), 'p');
  encoder.AddPage(reinterpret_cast<std::byte*>(page.data()));
  return encoder.header() + std::string(StateOf(model).size(), 's') + page + encoder.Trailer();
}

}  // namespace

std::vector<std::string> Seeds() {
  const SessionFile session = {
      .key = {.model = 0, .id = "\n\xff", .owner = "owner"},
      .position = Position{7},
      .draft_tokens = kDraftTokens,
      .record = {.opening_request = "open",
                 .first_epoch = Epoch{5},
                 .epoch = Epoch{6},
                 .recent_commits = {1, 2},
                 .generation = Generation{.request_id = "generate",
                                          .tokens = std::vector(2, SampledToken{3, -1})}}};
  std::string version_one(42, '\0');
  version_one[0] = version_one[5] = version_one[13] = 1;  // The version and the two epochs.
  std::vector<std::string> seeds = {EncodeRecord(session.record), version_one};

  for (const StoredModel& model : kModels) {
    const SnapshotLayout layout = model.Layout(kDraftTokens);
    const State state = StateOf(model);
    seeds.push_back(WholeFile(model, {layout, {7}, state}));
    seeds.push_back(WholeFile(model, EncodeSession(model, {session, "era"}, state)));
    safetensors::Header bare = layout.Places();
    for (auto& [name, entry] : bare.entries) {
      entry.offset = bare.data_bytes - entry.offset - entry.bytes;
    }
    seeds.push_back(FormatHeader(bare) + std::string(state.size(), 's'));
  }
  return seeds;
}

}  // namespace rondo::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::span<const std::byte> file = std::as_bytes(std::span(data, size));
  for (const rondo::StoredModel& model : rondo::fuzz::kModels) {
    rondo::fuzz::CheckDecoder(model, file);
    rondo::fuzz::CheckSessionHeader(model, file);
  }
  rondo::fuzz::CheckRecord({reinterpret_cast<const char*>(data), size});
  return 0;
}
