// The scheduler's interface to the state folder, which has one file for each session.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "server/core/record.h"
#include "server/core/request.h"

namespace rondo {

// What a file says of its session.
struct SessionFile {
  SessionKey key;
  Position position{};
  int32_t draft_tokens = 0;  // As in a StateTransfer.
  SessionRecord record;
};

// How a session ended.
struct Tombstone {
  SessionKey key;
  std::string opening_request;  // The id of the request that created it. Empty if that is unknown.
  Reason why;                   // Closed, expired or lost.
  Epoch last_epoch{};
};

// What a folder held when the server started.
struct FolderContents {
  struct Found {
    SessionFile file;
    bool current = false;  // False after a crash: the session may have been ahead of its file.
    // How many of its sealed pages a later write can leave as they are. None if they are stored in
    // another dtype than the model now has.
    int64_t reusable_pages = 0;
  };

  std::vector<Found> sessions;
  std::vector<Tombstone> tombstones;  // The oldest first.
  std::vector<std::string> unusable;  // The names of files whose sessions are lost.
  // The name of a session's file, whether or not it exists.
  std::function<std::string(const SessionKey&)> file_name;
};

// Jobs run in any order, but no two in flight are about the same key. One that succeeds is durable.
// One that fails, or that a crash interrupts, leaves the file either as it was or as asked. A read
// fails with DataLoss if the file is missing or damaged; after any other error it may yet succeed.
//
// A state with many pages takes several jobs, in the order of its pages. A read gets `state` in its
// first job. A write has `state` in its last, which is the one that commits. A write skips the
// sealed pages that are already on the disk, and fails with NotFound if they are missing.
struct DiskJob {
  enum class Kind { kWrite, kRead, kRemove };

  Kind kind;
  SessionFile file;  // A read has no record, and a removal has only the key.

  // This memory belongs to the job until it ends.
  std::byte* state = nullptr;    // The slot's canonical form.
  std::vector<std::byte*> tail;  // Goes with the `state`: the pages that are not sealed.
  int64_t first_page = 0;
  std::vector<std::byte*> sealed;  // Consecutive pages, from that one on.
};

}  // namespace rondo
