// A saved session: a snapshot whose metadata also says whose it is and what the scheduler knew of
// it. The file needs nothing else, so it means the same in any folder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "safetensors/header.h"
#include "server/backend/program.h"
#include "server/store/snapshot.h"

namespace rondo {

struct StoredModel {
  SnapshotLayout Layout(int draft_tokens) const {
    return {fingerprint, StateLayout(program).Tensors(draft_tokens)};
  }

  std::string name;
  std::string fingerprint;
  Program program;
};

// The strings may hold any bytes.
struct SessionName {
  int model = 0;  // An index among the stored models.
  std::string owner;
  std::string id;

  bool operator==(const SessionName&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const SessionName& name) {
    return Hash::combine(std::move(hash), name.model, name.owner, name.id);
  }
};

struct SavedSession {
  bool operator==(const SavedSession&) const = default;

  SessionName name;
  uint64_t position = 0;
  int draft_tokens = 0;  // As in a StateTransfer.
  std::string record;    // The scheduler's: any bytes, up to 64 MiB.
};

// The bytes that go before `state`. StateFolder explains `era`.
std::string EncodeSessionHeader(const StoredModel& model, const SavedSession& session,
                                const std::string& era, std::span<const std::byte> state);

// What a header says of its session, unchecked. Whatever is missing is empty.
struct SessionLabel {
  std::string model;
  std::string fingerprint;
  std::string owner;
  std::string id;
  std::string era;
};

SessionLabel ReadSessionLabel(const safetensors::Metadata& metadata);

// Makes every check that needs no data. `index` is the model's. Errors are as in snapshot.h.
absl::StatusOr<SavedSession> DecodeSessionHeader(const StoredModel& model, int index,
                                                 const safetensors::Header& header);

}  // namespace rondo
