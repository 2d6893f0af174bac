// A state folder in memory, for a HashBackend's states. The test says when and how each job ends.
#pragma once

#include <cstddef>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "server/core/disk_job.h"
#include "tests/server/hash_backend.h"

namespace rondo::test {

class FakeDisk {
 public:
  enum class Fate { kSucceed, kFail, kFailAfterTakingEffect };

  struct File {
    SessionFile header;
    Words state;
    bool current = true;
    bool damaged = false;
    bool damage_shows_at_start = false;
  };

  static std::string NameOf(const SessionKey& key) {
    return absl::StrCat(key.owner, "/", key.model, "/", key.id);
  }

  File* Find(const SessionKey& key) {
    const auto found = files.find(NameOf(key));
    return found == files.end() ? nullptr : &found->second;
  }

  void Start(DiskJob job) {
    for (const DiskJob& other : jobs) EXPECT_NE(other.file.key, job.file.key) << "two jobs at once";
    jobs.push_back(std::move(job));
  }

  // A job touches its memory only now, so it shows if the scheduler has reused that too soon.
  std::pair<SessionKey, absl::Status> Finish(size_t index, Fate fate) {
    const DiskJob job = std::move(jobs[index]);
    jobs.erase(jobs.begin() + static_cast<std::ptrdiff_t>(index));
    absl::Status status = fate == Fate::kFail ? absl::OkStatus() : Run(job);
    if (fate != Fate::kSucceed) status = absl::UnavailableError("the disk is full");
    return {job.file.key, status};
  }

  // What the next run finds.
  FolderContents Reopen(bool after_clean_stop) {
    jobs.clear();
    FolderContents contents{.file_name = NameOf};
    for (auto& [name, file] : files) {
      file.current &= after_clean_stop;
      if (file.damage_shows_at_start) {
        contents.unusable.push_back(name);
      } else {
        contents.sessions.push_back({.file = file.header, .current = file.current});
      }
    }
    return contents;
  }

  std::map<std::string, File> files;
  std::vector<DiskJob> jobs;

 private:
  absl::Status Run(const DiskJob& job) {
    const SessionFile& header = job.file;
    if (job.kind == DiskJob::Kind::kRemove) {
      files.erase(NameOf(header.key));
      return absl::OkStatus();
    }
    const size_t words = header.draft_tokens + 1;
    if (job.kind == DiskJob::Kind::kWrite) {
      File& file = files[NameOf(header.key)] = {.header = header, .state = Words(words)};
      file.header.record = header.record;
      std::memcpy(file.state.data(), job.state, words * kWordBytes);
      return absl::OkStatus();
    }
    File& file = files.at(NameOf(header.key));
    EXPECT_EQ(file.header.position, header.position);
    EXPECT_EQ(file.header.draft_tokens, header.draft_tokens);
    std::memcpy(job.state, file.state.data(), file.state.size() * kWordBytes);
    file.damage_shows_at_start = file.damaged;
    return file.damaged ? absl::DataLossError("bad checksum") : absl::OkStatus();
  }
};

}  // namespace rondo::test
