// Lines in which sessions wait. Joining and leaving take constant time and allocate nothing.
#pragma once

#include <cstdint>

namespace rondo {

struct Session;
class Line;

// A session's place in at most one line at a time. It leaves the line when it is destroyed.
class Link {
 public:
  explicit Link(Session* session) : session_(session) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { Leave(); }

  bool linked() const { return line_ != nullptr; }
  bool in(const Line& line) const { return line_ == &line; }

  void Leave();

 private:
  friend class Line;

  Session* const session_;
  Line* line_ = nullptr;
  Link* before_ = this;
  Link* after_ = this;
};

class Line {
 public:
  Line() = default;
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line() {
    while (!empty()) PopFront();
  }

  bool empty() const { return front() == nullptr; }
  int64_t size() const { return size_; }
  Session* front() const { return ends_.after_->session_; }  // Null if it is empty.

  // At the back. A link that is already in this line keeps its place; it leaves any other.
  void Join(Link& link) {
    if (link.in(*this)) return;
    link.Leave();
    link.line_ = this;
    ++size_;
    link.before_ = ends_.before_;
    link.after_ = &ends_;
    link.before_->after_ = ends_.before_ = &link;
  }

  Session* PopFront() {
    Session* session = front();
    ends_.after_->Leave();
    return session;
  }

  // The first session for which `test` is true, or null. The test must not change this line.
  template <typename Test>
  Session* Find(Test test) const {
    const Link* link = ends_.after_;
    while (link != &ends_ && !test(*link->session_)) link = link->after_;
    return link->session_;
  }

  void ForEach(auto visit) const {
    Find([&](Session& session) {
      visit(session);
      return false;
    });
  }

 private:
  friend class Link;

  Link ends_{nullptr};  // Closes the ring.
  int64_t size_ = 0;
};

inline void Link::Leave() {
  if (line_ == nullptr) return;
  before_->after_ = after_;
  after_->before_ = before_;
  before_ = after_ = this;
  --line_->size_;
  line_ = nullptr;
}

}  // namespace rondo
