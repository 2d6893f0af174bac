#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "server/backend/backend.h"

namespace rondo::test {

// Keeps page tables in the engine's place, for a rig in which a session is known by its slot
// number. Pages are handed out in a random order, and copies of a session share its sealed ones.
class RigPages {
 public:
  // The pages lie from `first_byte` on in the pool. Without full attention there are none.
  RigPages(const StateLayout& layout, int64_t first_byte, int pages, int slots);

  // What must be done on the device before the pages of a change are used.
  struct Preparation {
    std::vector<Page> taken;  // They hold stale values.
    std::vector<PageCopy> copies;
  };

  // Makes `to` the session `from`, or an empty one if that is negative, less `rewind` tokens and
  // with room for `tokens` more. Returns the position of the first of those.
  int64_t Extend(int from, int to, int rewind, int64_t tokens, Preparation& preparation);

  // Makes `to` the first `tokens` of the session `from`, in the same pages.
  void Share(int from, int to, int64_t tokens);

  int64_t length(int slot) const { return sessions_[slot].length; }
  std::span<const Page> pages(int slot) const { return sessions_[slot].pages; }

  // Between the bytes of a session's pages and its keys and values in fp32, token by token. If all
  // attention has windows, a token has one unused float, so that a state still shows its length.
  int64_t token_floats() const {
    return rows_.empty() ? has_attention_ : page_elements_ / kPageTokens;
  }
  void Unpack(std::span<const std::byte> pages, std::span<float> tokens) const;
  void Pack(std::span<const float> tokens, std::span<std::byte> pages) const;

 private:
  struct Session {
    int64_t length = 0;
    std::vector<Page> pages;
  };

  Page Take(std::span<const Page> besides);

  // Calls visit(index among the tokens' floats, index among the pages' elements).
  template <typename Visit>
  void ForEachElement(int64_t floats, Visit visit) const;

  bool has_attention_;
  DType dtype_;
  int64_t page_elements_;
  std::vector<int> rows_;  // The head_dim of each [kPageTokens, head_dim] block of a page.
  std::vector<Page> all_;
  std::vector<Session> sessions_;
};

}  // namespace rondo::test
