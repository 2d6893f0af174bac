#include "tests/support/rig_pages.h"

#include <algorithm>
#include <random>
#include <stdexcept>
#include <utility>

namespace rondo::test {

RigPages::RigPages(const StateLayout& layout, int64_t first_byte, int pages, int slots)
    : has_attention_(!layout.kv_caches().empty()),
      dtype_(layout.page_dtype()),
      page_elements_(layout.page_bytes() / SizeOf(dtype_)),
      sessions_(slots) {
  for (const StateLayout::KvCache& cache : layout.kv_caches()) {
    if (cache.spec.window == 0)
      rows_.insert(rows_.end(), cache.spec.cached_heads(), cache.spec.head_dim);
  }
  for (int i = 0; i < pages; ++i) all_.push_back(Page{first_byte + i * layout.page_bytes()});
  std::ranges::shuffle(all_, std::mt19937(1));
}

int64_t RigPages::Extend(int from, int to, int rewind, int64_t tokens, Preparation& preparation) {
  if (!has_attention_) return 0;
  Session session = from < 0 ? Session{} : sessions_[from];
  const int64_t position = session.length - rewind;
  session.length = position + tokens;
  if (rows_.empty()) {
    sessions_[to] = std::move(session);
    return position;
  }
  session.pages.resize(PagesFor(position));
  if (from != to) {
    const int64_t sealed = SealedPages(position, kMaxDecodeTokens);
    for (Page& page : std::span(session.pages).subspan(sealed)) {
      preparation.copies.push_back({page, Take(session.pages)});
      page = preparation.copies.back().to;
    }
  }
  while (std::ssize(session.pages) < PagesFor(session.length)) {
    session.pages.push_back(preparation.taken.emplace_back(Take(session.pages)));
  }
  sessions_[to] = std::move(session);
  return position;
}

void RigPages::Share(int from, int to, int64_t tokens) {
  if (!has_attention_) return;
  sessions_[to] = {tokens, sessions_[from].pages};
  if (!rows_.empty()) sessions_[to].pages.resize(PagesFor(tokens));
}

Page RigPages::Take(std::span<const Page> besides) {
  const auto free = std::ranges::find_if(all_, [&](Page page) {
    const auto has = [&](std::span<const Page> pages) {
      return std::ranges::count(pages, page) > 0;
    };
    return !has(besides) && std::ranges::none_of(sessions_, has, &Session::pages);
  });
  if (free == all_.end()) throw std::length_error("the sessions exceed Options::slot_pages");
  return *free;
}

template <typename Visit>
void RigPages::ForEachElement(int64_t floats, Visit visit) const {
  for (int64_t token = 0, next = 0; next < floats && !rows_.empty(); ++token) {
    int64_t block = token / kPageTokens * page_elements_;
    for (const int64_t head_dim : rows_) {
      for (int i = 0; i < head_dim; ++i) visit(next++, block + token % kPageTokens * head_dim + i);
      block += kPageTokens * head_dim;
    }
  }
}

void RigPages::Unpack(std::span<const std::byte> pages, std::span<float> tokens) const {
  ForEachElement(std::ssize(tokens), [&](int64_t in_tokens, int64_t in_pages) {
    tokens[in_tokens] = LoadElement(dtype_, pages.data(), in_pages);
  });
}

void RigPages::Pack(std::span<const float> tokens, std::span<std::byte> pages) const {
  ForEachElement(std::ssize(tokens), [&](int64_t in_tokens, int64_t in_pages) {
    StoreElement(dtype_, tokens[in_tokens], pages.data(), in_pages);
  });
}

}  // namespace rondo::test
