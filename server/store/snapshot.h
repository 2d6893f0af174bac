// Snapshots: a session's state as one safetensors file. docs/formats.md specifies the format.
//
// Hashing a state takes time in proportion to its size, so none of this is for the engine's thread.
// An error's message is short and printable whatever the file holds, and its code gives the cause:
//
//   DATA_LOSS            truncated, corrupt, or not a safetensors file
//   FAILED_PRECONDITION  another model's
//   UNIMPLEMENTED        a newer format
//   INVALID_ARGUMENT     its tensors are not those of the state
//   OUT_OF_RANGE         a value does not fit the model's dtype
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "safetensors/header.h"
#include "server/backend/program.h"
#include "server/backend/state_layout.h"
#include "server/base/checksum.h"
#include "server/store/page_layout.h"

namespace rondo {

inline constexpr char kFingerprintKey[] = "rondo.fingerprint";
inline constexpr char kDataChecksumKey[] = "rondo.data_checksum";  // Only without pages.
inline constexpr char kPagesTensor[] = "pages";
inline constexpr char kChecksumsTensor[] = "rondo.checksums";

// The value of kChecksumsTensor. It comes last in the file, so that the data can be streamed.
struct SnapshotChecksums {
  bool operator==(const SnapshotChecksums&) const = default;

  uint64_t state = 0;
  uint64_t pages = 0;
};

// What a snapshot of some model holds. Its `state` is the tensors' fp32 values, end to end.
struct SnapshotLayout {
  static SnapshotLayout Of(std::string fingerprint, const Program& program, int draft_tokens = 0);

  // Where the tensors lie in the state.
  safetensors::Header Places() const;

  // Hashes the state's tensors in the order of their names, so the checksum stays the same if
  // another tool reorders them in the file.
  uint64_t StateChecksum(std::span<const std::byte> state) const;

  PageCounts PagesAt(uint64_t position) const { return pages.At(position, draft_tokens); }

  std::string fingerprint;
  std::vector<StateTensor> tensors;
  PageLayout pages;
  int draft_tokens = 0;
};

// A snapshot's position, and which of its pages it holds.
struct SnapshotExtent {
  bool operator==(const SnapshotExtent&) const = default;

  uint64_t position = 0;
  int64_t first_page = 0;  // The file of a saved session leaves out the sealed pages.
};

// A snapshot is header(), the state, each page from the extent's first on, and Trailer().
class SnapshotEncoder {
 public:
  // The header's checksum also covers those keys of `metadata` that start with "rondo.".
  SnapshotEncoder(const SnapshotLayout& layout, SnapshotExtent extent,
                  std::span<const std::byte> state, safetensors::Metadata metadata = {});

  const std::string& header() const { return header_; }

  // Call it before each page is sent. It zeroes the rows past the last token.
  void AddPage(std::byte* page);

  // Empty for a model without pages.
  std::string Trailer() const;

 private:
  const PageLayout pages_;
  const uint64_t position_;
  const uint64_t state_checksum_;
  int64_t next_page_;
  Checksum pages_checksum_;
  std::string header_;
};

// `prefix` is the start of the file, and must include the whole header.
absl::StatusOr<safetensors::Header> ParseSnapshotHeader(std::span<const std::byte> prefix);

// Makes every check that needs no data. A bare file is at position 0.
absl::StatusOr<SnapshotExtent> CheckSnapshotHeader(const SnapshotLayout& layout,
                                                   const safetensors::Header& header);

// The first of CheckSnapshotHeader's checks: the format's version and the metadata's checksum.
// `layout` may be of any model.
absl::Status CheckSnapshotMetadata(const SnapshotLayout& layout,
                                   const safetensors::Metadata& metadata);

// Whether the file has no metadata of Rondo's, and so no checksums and no pages.
bool IsBare(const safetensors::Metadata& metadata);

// The dtype of the file's KV pages, which may differ from the model's. Requires a header that has
// passed CheckSnapshotHeader.
DType PageDTypeOf(const safetensors::Header& header);

// Empty if there is no such key.
std::string_view ValueOf(const safetensors::Metadata& metadata, std::string_view key);

absl::Status CorruptSnapshot(std::string_view cause);

}  // namespace rondo
