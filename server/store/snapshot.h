// Snapshots: a session's state as one safetensors file. docs/state.md specifies the format.
//
// Hashing a state takes time in proportion to its size, so none of this is for the engine's thread.
// An error's message is short and printable whatever the file holds, and its code gives the cause:
//
//   DATA_LOSS            truncated, corrupt, or not a safetensors file
//   FAILED_PRECONDITION  another model's
//   UNIMPLEMENTED        a newer format
//   INVALID_ARGUMENT     its tensors are not those of the state
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "safetensors/header.h"
#include "server/backend/program.h"
#include "server/backend/state_layout.h"

namespace rondo {

inline constexpr char kFingerprintKey[] = "rondo.fingerprint";

// Empty if there is no such key.
std::string_view ValueOf(const safetensors::Metadata& metadata, std::string_view key);

// What a snapshot of some model holds. Its state is the tensors' fp32 values, end to end.
struct SnapshotLayout {
  std::string fingerprint;
  std::vector<StateTensor> tensors;
};

// The bytes that make a snapshot when `state` follows them. The checksum also covers those keys of
// `metadata` that start with "rondo.".
std::string EncodeSnapshotHeader(const SnapshotLayout& layout, uint64_t position,
                                 std::span<const std::byte> state,
                                 safetensors::Metadata metadata = {});

// From a prefix of the file that has at least the whole header.
absl::StatusOr<safetensors::Header> ParseSnapshotHeader(std::span<const std::byte> prefix);

// Makes every check that needs no data, and returns the position. A bare file, which has no
// metadata of Rondo's, is at position 0.
absl::StatusOr<uint64_t> CheckSnapshotHeader(const SnapshotLayout& layout,
                                             const safetensors::Header& header);

// The part of that which needs no model: the format's version and the metadata's checksum.
absl::Status CheckSnapshotMetadata(const safetensors::Metadata& metadata);

// Takes a file in pieces of any size, and copies each straight to its place in the state. It does
// not look at the values. One thread at a time; after an error, only destroy it.
class SnapshotDecoder {
 public:
  static constexpr int64_t kMaxHeaderBytes = 1 << 20;

  // `state` has the size of the layout's tensors, and outlives the decoder.
  SnapshotDecoder(SnapshotLayout layout, std::span<std::byte> state,
                  int64_t max_header_bytes = kMaxHeaderBytes);

  // Refuses a file as soon as its header shows a reason to.
  absl::Status Feed(std::span<const std::byte> bytes);

  // After the last piece. Returns the position; only then can the state be trusted.
  absl::StatusOr<uint64_t> Finish() const;

 private:
  absl::Status FeedHeader(std::span<const std::byte>& bytes);

  const SnapshotLayout layout_;
  const std::span<std::byte> state_;
  const int64_t max_header_bytes_;

  std::vector<std::byte> prefix_;  // Until the header is whole.
  std::optional<safetensors::Header> header_;
  uint64_t position_ = 0;
  std::vector<std::span<std::byte>> unfilled_;  // The next to be filled is at the back.
};

}  // namespace rondo
