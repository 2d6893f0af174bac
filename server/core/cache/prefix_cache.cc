#include "server/core/cache/prefix_cache.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace rondo {
namespace {

const QueuedAppend& AppendOf(const Session& session) {
  return std::get<QueuedAppend>(session.queue.front());
}

// Marks each prefix whose next block has a special token, if that is among the first or last few
// such blocks. The first are where a system prompt ends. The last are where the latest turns begin,
// which a template may render differently next time.
std::vector<bool> FindBoundaries(std::span<const int32_t> ids, size_t blocks,
                                 std::span<const int32_t> special_ids) {
  constexpr int kAtEachEnd = 2;
  std::vector<bool> marks(blocks);
  const auto mark_first = [&](auto indices) {
    int marked = 0;
    for (const size_t index : indices) {
      const std::span rest = ids.subspan((index + 1) * kBlockTokens);
      marks[index] = std::ranges::any_of(
          rest.first(std::min<size_t>(rest.size(), kBlockTokens)),
          [&](int32_t id) { return std::ranges::binary_search(special_ids, id); });
      if (marks[index] && ++marked == kAtEachEnd) return;
    }
  };
  // The last prefix gets an entry anyway.
  const auto indices = std::views::iota(size_t{0}, blocks - 1);
  mark_first(indices);
  mark_first(indices | std::views::reverse);
  return marks;
}

// At this interval, entries' slots take at most an eighth of the memory of their pages. It is
// capped, so that a long prompt gets entries however large its slot is.
int64_t BlocksBetweenEntries(const ModelPlan& model) {
  constexpr int64_t kMostBlocks = 8192 / kBlockTokens;
  if (model.page_bytes == 0) return kMostBlocks;
  return std::clamp<int64_t>(8 * model.slot_bytes / model.page_bytes, 1, kMostBlocks);
}

}  // namespace

PrefixCache::PrefixCache(Context& context, DevicePool& pool, std::span<std::byte> host_memory)
    : context_(context), entries_(context, tree_, pool, host_memory) {}

PrefixCache::Prompt* PrefixCache::Find(const Session& session) {
  const auto found = prompts_.find(&session);
  return found == prompts_.end() ? nullptr : &found->second;
}

void PrefixCache::Begin(Session& session) {
  const ModelPlan& model = context_.ModelOf(session);
  const auto* append = session.front<QueuedAppend>();
  if (!model.prefix_cache || !session.blank || append == nullptr ||
      append->tokens <= kBlockTokens || prompts_.contains(&session)) {
    return;
  }
  const std::vector<int32_t> ids = append->Ids(model);
  Prompt& prompt = prompts_[&session];
  prompt.path = tree_.Insert(session.key, std::span(ids).first(ids.size() - 1));
  prompt.before_boundary = FindBoundaries(ids, prompt.path.size(), model.special_ids);
}

Prefix* PrefixCache::LongestHit(const Session& session, const Prompt& prompt) const {
  if (!AppendOf(session).may_skip_tokens() || !context_.awaiting_cache.empty()) return nullptr;
  const auto longest_first = prompt.path | std::views::reverse;
  const auto hit = std::ranges::find_if(
      longest_first, [](const Prefix* prefix) { return CacheEntries::Has(*prefix); });
  return hit == longest_first.end() ? nullptr : *hit;
}

SessionList* PrefixCache::FindLeader(const Session& session) {
  Prompt* prompt = Find(session);
  if (prompt == nullptr || !AppendOf(session).may_skip_tokens()) return nullptr;
  const Prefix* hit = LongestHit(session, *prompt);
  const int64_t hit_blocks = hit != nullptr ? hit->blocks : 0;
  // The prefill that it last waited for wrote no entry, probably for lack of room, so do not wait
  // again.
  if (hit_blocks < prompt->awaited_blocks) return nullptr;
  for (Prefix* prefix : std::span(prompt->path).subspan(hit_blocks) | std::views::reverse) {
    if (prefix->leader == nullptr || prefix->leader == &session) continue;
    prompt->awaited_blocks = prefix->blocks;
    return &prefix->followers;
  }
  return nullptr;
}

std::vector<Page> PrefixCache::TakeHit(const Session& session) {
  Prompt* prompt = Find(session);
  if (prompt == nullptr) return {};
  prompt->hit = LongestHit(session, *prompt);
  if (prompt->hit == nullptr) return {};
  entries_.BeginUse(*prompt->hit);
  prompt->hit_tier = CacheEntries::Has(*prompt->hit, Tier::kDevice) ? Tier::kDevice : Tier::kHost;

  std::vector<Page> pages;
  for (int64_t block = 0; block < prompt->hit->blocks; ++block) {
    const std::optional<Page> page = CacheEntries::DevicePage(*prompt->path[block]);
    if (!page) break;
    pages.push_back(*page);
  }
  prompt->shared_pages = pages.size();
  return pages;
}

bool PrefixCache::DropHit(const Session& session) {
  Prompt* prompt = Find(session);
  if (prompt == nullptr || prompt->hit == nullptr) return false;
  entries_.EndUse(*std::exchange(prompt->hit, nullptr));
  return true;
}

void PrefixCache::Start(Session& session) {
  const Prompt* prompt = Find(session);
  if (prompt == nullptr) return;
  QueuedAppend& append = *session.front<QueuedAppend>();
  append.tokens_done = append.cached_tokens = prompt->hit != nullptr ? prompt->hit->tokens() : 0;
  for (Prefix* prefix : std::span(prompt->path).subspan(append.tokens_done / kBlockTokens)) {
    if (prefix->leader == nullptr) prefix->leader = &session;
  }
}

bool PrefixCache::NeedsRestore(const Session& session) const {
  const auto found = prompts_.find(&session);
  if (found == prompts_.end()) return false;
  return found->second.hit != nullptr && found->second.hit_tier == Tier::kHost;
}

// The state goes where a prefill that had come so far would have left it.
void PrefixCache::AddRestore(const Session& session, std::vector<StateTransfer>& states,
                             std::vector<PageTransfer>& pages) {
  Prompt& prompt = *Find(session);
  const Allocation& room = session.state.allocation();
  std::byte* const state = entries_.HostSlot(*prompt.hit);
  const int64_t position = prompt.hit->tokens();
  states.push_back({.slot = room.scratch, .state = state, .position = position});
  if (const auto slot = BeginWrite(prompt, *prompt.hit)) {
    states.push_back({.slot = *slot, .state = state, .position = position});
  }
  const size_t end = entries_.PagesOf(*prompt.hit);
  for (size_t index = prompt.shared_pages; index < end; ++index) {
    pages.push_back({.page = room.pages[index], .host = entries_.HostPage(*prompt.path[index])});
  }
}

void PrefixCache::PlanSlice(const Session& session, TokenRun& run) {
  Prompt* prompt = Find(session);
  if (prompt == nullptr) return;
  if (prompt->hit != nullptr) run.read_slot = CacheEntries::DeviceSlot(*prompt->hit);
  const int64_t end =
      std::min((run.position + run.num_tokens) / kBlockTokens, std::ssize(prompt->path));
  for (int64_t index = run.position / kBlockTokens; index < end; ++index) {
    Prefix& prefix = *prompt->path[index];
    const auto slot = WantsEntry(*prompt, prefix) ? BeginWrite(*prompt, prefix) : std::nullopt;
    if (slot) {
      prompt->checkpoints.push_back(
          {.tokens = static_cast<int32_t>(prefix.tokens() - run.position), .slot = *slot});
    } else {
      StopLeading(session, prefix);
    }
  }
  run.checkpoints = prompt->checkpoints;
}

bool PrefixCache::WantsEntry(const Prompt& prompt, const Prefix& prefix) const {
  return &prefix == prompt.path.back() || prompt.before_boundary[prefix.blocks - 1] ||
         prefix.children > 1 || !prefix.followers.empty() ||
         prefix.blocks % BlocksBetweenEntries(context_.models[prefix.model]) == 0;
}

std::optional<Slot> PrefixCache::BeginWrite(Prompt& prompt, Prefix& prefix) {
  const std::optional<Slot> slot = entries_.BeginWrite(prefix);
  if (slot) prompt.writing.push_back(&prefix);
  return slot;
}

void PrefixCache::FinishJob(const Session& session) {
  Prompt* prompt = Find(session);
  if (prompt == nullptr) return;
  prompt->checkpoints.clear();
  for (Prefix* prefix : std::exchange(prompt->writing, {})) {
    entries_.FinishWrite(*prefix, session.state.allocation());
    StopLeading(session, *prefix);
  }
  DropHit(session);
}

void PrefixCache::StopLeading(const Session& session, Prefix& prefix) {
  if (prefix.leader != &session) return;
  prefix.leader = nullptr;
  while (!prefix.followers.empty()) context_.MarkDirty(*prefix.followers.PopFront());
}

void PrefixCache::End(const Session& session) {
  Prompt* prompt = Find(session);
  if (prompt == nullptr) return;
  DropHit(session);
  for (Prefix* prefix : prompt->writing) entries_.AbortWrite(*prefix);
  for (Prefix* prefix : prompt->path) StopLeading(session, *prefix);
  tree_.Release(*prompt->path.back());
  prompts_.erase(&session);
}

}  // namespace rondo
