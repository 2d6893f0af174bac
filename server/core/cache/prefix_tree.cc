#include "server/core/cache/prefix_tree.h"

namespace rondo {

std::vector<Prefix*> PrefixTree::Insert(const SessionKey& key, std::span<const int32_t> ids) {
  std::vector<Prefix*> path;
  Prefix* parent = &roots_[{key.model, key.owner}];
  for (; ids.size() >= kBlockTokens; ids = ids.subspan(kBlockTokens)) {
    auto found = prefixes_.find(Edge{parent, ids.first(kBlockTokens)});
    if (found == prefixes_.end()) {
      auto child = std::make_unique<Prefix>();
      child->parent = parent;
      child->model = key.model;
      child->blocks = parent->blocks + 1;
      std::ranges::copy(ids.first(kBlockTokens), child->last_block.begin());
      ++parent->children;
      const Edge edge{parent, child->last_block};
      found = prefixes_.emplace(edge, std::move(child)).first;
    }
    parent = path.emplace_back(found->second.get());
  }
  Hold(*parent);
  return path;
}

void PrefixTree::Release(Prefix& prefix) {
  --prefix.holds;
  for (Prefix* unused = &prefix; unused->blocks > 0 && unused->holds + unused->children == 0;) {
    Prefix* parent = unused->parent;
    --parent->children;
    prefixes_.erase(prefixes_.find(Edge{parent, unused->last_block}));
    unused = parent;
  }
}

}  // namespace rondo
