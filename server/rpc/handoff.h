// Which thread takes a message of appends through the steps before and after the engine's own.
//
// For a small message the choice matters more than the work. gRPC reads each one on whichever of
// its threads has slept longest, where nothing is in the cache. Waking a thread takes longer than a
// decode, and each thread that polls makes the others slower to wake.
#pragma once

#include <cstdint>

#include "server/base/task_pool.h"
#include "server/rpc/environment.h"

namespace rondo {

// The task may run before this returns. `bytes` is the message's size.
void HandOffStaging(Environment& environment, int64_t bytes, TaskPool::Task task);

// The task runs apart from the caller. `bytes` is the size of the inputs and outputs.
void HandOffReply(Environment& environment, int64_t bytes, TaskPool::Task task);

}  // namespace rondo
