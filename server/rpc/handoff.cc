#include "server/rpc/handoff.h"

#include <utility>

namespace rondo {
namespace {

constexpr int64_t kSmallBytes = 64 << 10;

// The step must be brief, and hold up no other message. With shared memory, a small message can
// name large tensors.
bool EngineHasTime(const Environment& environment, int64_t bytes) {
  const Backlog& backlog = environment.backlog;
  return bytes <= kSmallBytes && !environment.config.shared_memory && backlog.messages == 1 &&
         backlog.unanswered_appends == 0;
}

void PostToEngine(Engine& engine, TaskPool::Task task) {
  engine.Post([task = std::move(task)](Scheduler&, absl::Time) mutable { std::move(task)(); });
}

}  // namespace

void HandOffStaging(Environment& environment, int64_t bytes, TaskPool::Task task) {
  if (EngineHasTime(environment, bytes)) {
    PostToEngine(environment.engine, std::move(task));
  } else if (bytes <= kSmallBytes && environment.replies.spinning()) {
    environment.replies.Post(std::move(task));
  } else {
    std::move(task)();
  }
}

void HandOffReply(Environment& environment, int64_t bytes, TaskPool::Task task) {
  if (EngineHasTime(environment, bytes)) {
    PostToEngine(environment.engine, std::move(task));
  } else {
    environment.replies.Post(std::move(task));
  }
}

}  // namespace rondo
