// Intrusive lists of sessions. Adding and removing take constant time and allocate nothing.
#pragma once

#include <cstdint>

namespace rondo {

struct Session;
class SessionList;

// Links a session into at most one list at a time, and unlinks it when it is destroyed.
class ListHook {
 public:
  explicit ListHook(Session* session) : session_(session) {}
  ListHook(const ListHook&) = delete;
  ListHook& operator=(const ListHook&) = delete;
  ~ListHook() { Unlink(); }

  bool linked() const { return list_ != nullptr; }
  bool in(const SessionList& list) const { return list_ == &list; }

  void Unlink();

 private:
  friend class SessionList;

  Session* const session_;
  SessionList* list_ = nullptr;
  ListHook* before_ = this;
  ListHook* after_ = this;
};

class SessionList {
 public:
  SessionList() = default;
  SessionList(const SessionList&) = delete;
  SessionList& operator=(const SessionList&) = delete;
  ~SessionList() {
    while (!empty()) PopFront();
  }

  bool empty() const { return front() == nullptr; }
  int64_t size() const { return size_; }
  Session* front() const { return ends_.after_->session_; }  // Null if it is empty.

  // A hook that is already in this list keeps its place. One that is in another list leaves that.
  void PushBack(ListHook& hook) {
    if (hook.in(*this)) return;
    hook.Unlink();
    hook.list_ = this;
    ++size_;
    hook.before_ = ends_.before_;
    hook.after_ = &ends_;
    hook.before_->after_ = ends_.before_ = &hook;
  }

  Session* PopFront() {
    Session* session = front();
    ends_.after_->Unlink();
    return session;
  }

  // The first session for which `test` is true, or null. The test must not change this list.
  template <typename Test>
  Session* Find(Test test) const {
    const ListHook* hook = ends_.after_;
    while (hook != &ends_ && !test(*hook->session_)) hook = hook->after_;
    return hook->session_;
  }

  void ForEach(auto visit) const {
    Find([&](Session& session) {
      visit(session);
      return false;
    });
  }

 private:
  friend class ListHook;

  ListHook ends_{nullptr};  // The sentinel of the circular list.
  int64_t size_ = 0;
};

inline void ListHook::Unlink() {
  if (list_ == nullptr) return;
  before_->after_ = after_;
  after_->before_ = before_;
  before_ = after_ = this;
  --list_->size_;
  list_ = nullptr;
}

}  // namespace rondo
