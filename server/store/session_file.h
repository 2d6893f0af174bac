// A saved session: a snapshot whose metadata also says whose it is and what the scheduler knew of
// it. It leaves out the sealed pages, which are in a PageFile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "safetensors/header.h"
#include "server/backend/program.h"
#include "server/core/disk_job.h"
#include "server/store/snapshot.h"

namespace rondo {

struct StoredModel {
  SnapshotLayout Layout(int draft_tokens) const {
    return SnapshotLayout::Of(fingerprint, program, draft_tokens);
  }

  std::string name;
  std::string fingerprint;
  Program program;
};

// The index of the model with this name and fingerprint, or SessionKey::kNoModel.
int FindStoredModel(std::span<const StoredModel> models, std::string_view name,
                    std::string_view fingerprint);

// What a header says of its model and of its session, unchecked. Whatever is missing is empty, and
// the model has no program. `model` becomes the key's.
StoredModel ReadStoredModel(const safetensors::Metadata& metadata);
SessionKey ReadStoredKey(const safetensors::Metadata& metadata, int model);

struct SessionHeader {
  SessionFile file;
  std::string era;  // See StateFolder.
  int64_t sealed_pages = 0;
  // The last sealed page's checksum, which covers them all: see PageFile.
  uint64_t sealed_checksum = 0;
  DType page_dtype = DType::kFp32;
};

// `state` has StateBytes(model.program, header.file.draft_tokens). The pages that follow it are in
// the model's dtype, whatever `header` says.
SnapshotEncoder EncodeSession(const StoredModel& model, const SessionHeader& header,
                              std::span<const std::byte> state);

// Makes every check that needs no data. `index` is the model's. DATA_LOSS means damage. After any
// other error the file may be intact, and of use to another server or config.
absl::StatusOr<SessionHeader> DecodeSessionHeader(const StoredModel& model, int index,
                                                  const safetensors::Header& header);

}  // namespace rondo
