// A state folder in memory, for a HashBackend's states. The test says when and how each job ends.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <iterator>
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
    FolderContents::Found Describe() const {
      return {.file = header, .current = current, .reusable_pages = sealed_pages};
    }

    SessionFile header;
    int64_t sealed_pages = 0;
    Words state;
    std::vector<Words> tail;
    bool current = true;
    bool damaged = false;                // A read fails.
    bool damage_shows_at_start = false;  // Reopen lists it as unusable.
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
    // Sealed pages that no file refers to are swept away.
    std::erase_if(sealed, [this](const auto& pages) { return !files.contains(pages.first); });
    FolderContents contents{.tombstones = tombstones, .file_name = NameOf};
    for (auto& [name, file] : files) {
      file.current &= after_clean_stop;
      if (file.damage_shows_at_start) {
        contents.unusable.push_back(name);
      } else {
        contents.sessions.push_back(file.Describe());
      }
    }
    return contents;
  }

  std::map<std::string, File> files;
  std::map<std::string, std::vector<Words>> sealed;  // By file. A failed save may leave extra.
  std::vector<Tombstone> tombstones;
  std::vector<DiskJob> jobs;
  int64_t pages_written = 0;

 private:
  static Words LoadPage(const std::byte* page) {
    Words words(kPageTokens);
    std::memcpy(words.data(), page, kPageBytes);
    return words;
  }

  absl::Status Run(const DiskJob& job) {
    if (job.kind == DiskJob::Kind::kRead) return Read(job);
    if (job.kind == DiskJob::Kind::kWrite) {
      Write(job);
    } else {
      files.erase(NameOf(job.file.key));
      sealed.erase(NameOf(job.file.key));
    }
    return absl::OkStatus();
  }

  void Write(const DiskJob& job) {
    std::vector<Words>& pages = sealed[NameOf(job.file.key)];
    ASSERT_LE(job.first_page, std::ssize(pages)) << "it leaves a gap";
    const int64_t end = job.first_page + std::ssize(job.sealed);
    if (end > std::ssize(pages)) pages.resize(end);
    std::ranges::transform(job.sealed, pages.begin() + job.first_page, LoadPage);
    pages_written += std::ssize(job.sealed) + std::ssize(job.tail);
    if (job.state == nullptr) return;

    File& file = files[NameOf(job.file.key)] = {
        .header = job.file, .sealed_pages = end, .state = Words(job.file.draft_tokens + 1)};
    std::memcpy(file.state.data(), job.state, file.state.size() * kWordBytes);
    std::ranges::transform(job.tail, std::back_inserter(file.tail), LoadPage);
  }

  absl::Status Read(const DiskJob& job) {
    File& file = files.at(NameOf(job.file.key));
    EXPECT_EQ(file.header.position, job.file.position);
    EXPECT_EQ(file.header.draft_tokens, job.file.draft_tokens);
    EXPECT_LE(job.first_page + std::ssize(job.sealed), file.sealed_pages);
    for (size_t index = 0; index < job.sealed.size(); ++index) {
      const Words& page = sealed.at(NameOf(job.file.key)).at(job.first_page + index);
      std::memcpy(job.sealed[index], page.data(), kPageBytes);
    }
    if (job.state != nullptr) {
      std::memcpy(job.state, file.state.data(), file.state.size() * kWordBytes);
      EXPECT_EQ(job.tail.size(), file.tail.size());
      for (size_t index = 0; index < job.tail.size(); ++index) {
        std::memcpy(job.tail[index], file.tail.at(index).data(), kPageBytes);
      }
    }
    file.damage_shows_at_start = file.damaged;
    return file.damaged ? absl::DataLossError("bad checksum") : absl::OkStatus();
  }
};

}  // namespace rondo::test
