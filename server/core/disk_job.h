// What passes between the scheduler and a state folder, which has one file for each session.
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

// What a folder held when the server started.
struct FolderContents {
  struct Found {
    SessionFile file;
    bool current = false;  // Otherwise the session may have been further on, and a crash lost that.
  };

  std::vector<Found> sessions;
  std::vector<std::string> unusable;  // The names of files whose sessions are lost.
  // The name of a session's file, whether or not it exists.
  std::function<std::string(const SessionKey&)> file_name;
};

// Jobs run in any order, but no two in flight are about the same key. One that succeeds is durable.
// One that fails, or that a crash interrupts, leaves the file either as it was or as asked. A read
// fails with DataLoss if the file is missing or damaged; after any other error it may yet succeed.
struct DiskJob {
  enum class Kind { kWrite, kRead, kRemove };

  Kind kind;
  SessionFile file;  // A read has no record, and a removal has only the key.
  // Starts with the state, and belongs to the job until it ends. Null for a removal.
  std::byte* state = nullptr;
};

}  // namespace rondo
