#include "server/rpc/reply_pool.h"

#include <pthread.h>

#include <utility>

namespace rondo {

ReplyPool::ReplyPool(unsigned threads) {
  while (threads_.size() < threads) {
    threads_.emplace_back([this] {
      pthread_setname_np(pthread_self(), "rondo-reply");
      while (Task task = Next()) std::move(task)();
    });
  }
}

ReplyPool::~ReplyPool() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void ReplyPool::Post(Task task) {
  // Notifying under the lock keeps the pool alive: the task may be all that its owner waits for.
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

ReplyPool::Task ReplyPool::Next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
  if (tasks_.empty()) return nullptr;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace rondo
