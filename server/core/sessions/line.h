// Lines in which sessions wait. Joining and leaving take constant time and allocate nothing.
#pragma once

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

  void Leave() {
    before_->after_ = after_;
    after_->before_ = before_;
    before_ = after_ = this;
    line_ = nullptr;
  }

 private:
  friend class Line;

  Session* const session_;
  const Line* line_ = nullptr;
  Link* before_ = this;
  Link* after_ = this;
};

class Line {
 public:
  bool empty() const { return front() == nullptr; }
  Session* front() const { return ends_.after_->session_; }  // Null if it is empty.

  // At the back. A link that is already in this line keeps its place; it leaves any other.
  void Join(Link& link) {
    if (link.in(*this)) return;
    link.Leave();
    link.line_ = this;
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
  Link ends_{nullptr};  // Closes the ring.
};

}  // namespace rondo
