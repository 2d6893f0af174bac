#include "server/core/cache/cache_entries.h"

#include <algorithm>
#include <utility>

#include "server/backend/backend.h"

namespace rondo {
namespace {

constexpr Tier kCacheTiers[] = {Tier::kDevice, Tier::kHost};

// The tree's own memory, about 500 bytes a block, is bounded too. It is the larger part of an entry
// only for a small model.
constexpr int64_t kMaxBlocks = 1 << 19;

}  // namespace

CacheEntries::CacheEntries(const Context& context, PrefixTree& tree, DevicePool& pool,
                           std::span<std::byte> host_memory)
    : context_(context),
      tree_(tree),
      pool_(pool),
      host_memory_(host_memory),
      host_(std::ssize(host_memory), kStagingAlignment) {}

std::optional<Page> CacheEntries::DevicePage(const Prefix& prefix) {
  const Prefix::Copy& copy = CopyOf(prefix, Tier::kDevice);
  return copy.page_users > 0 ? std::optional(Page{copy.page}) : std::nullopt;
}

std::byte* CacheEntries::HostSlot(const Prefix& prefix) const {
  return &host_memory_[*CopyOf(prefix, Tier::kHost).slot];
}

std::byte* CacheEntries::HostPage(const Prefix& prefix) const {
  return &host_memory_[CopyOf(prefix, Tier::kHost).page];
}

int64_t CacheEntries::PagesOf(const Prefix& prefix) const {
  return context_.models[prefix.model].PagesAt(Position{} + prefix.tokens()).held;
}

void CacheEntries::BeginUse(Prefix& prefix) {
  Hold(prefix);
  prefix.last_used = floor_;
}

void CacheEntries::EndUse(Prefix& prefix) { Release(prefix); }

// While a prefix is held, it is in neither ranking.
void CacheEntries::Hold(Prefix& prefix) {
  PrefixTree::Hold(prefix);
  ++uses_;
  if (prefix.users++ == 0) Unrank(prefix);
}

void CacheEntries::Release(Prefix& prefix) {
  --uses_;
  if (--prefix.users == 0) Rank(prefix);
  tree_.Release(prefix);
}

std::optional<Slot> CacheEntries::BeginWrite(Prefix& prefix) {
  Prefix::Copy& copy = CopyOf(prefix, Tier::kDevice);
  if (copy.slot || !context_.awaiting_cache.empty()) return std::nullopt;
  const std::optional<Slot> slot = pool_.TakeSlotForCache(prefix.model);
  if (!slot) return std::nullopt;
  BeginUse(prefix);
  PrefixTree::Hold(prefix);
  copy.slot = static_cast<int64_t>(*slot);
  device_bytes_ += context_.models[prefix.model].slot_bytes;
  return slot;
}

void CacheEntries::FinishWrite(Prefix& prefix, const Allocation& room) {
  if (!Has(prefix)) ++entries_;
  CopyOf(prefix, Tier::kDevice).ready = true;
  for (Prefix* part = &prefix; PagesOf(*part) > 0; part = part->parent) {
    Prefix::Copy& copy = CopyOf(*part, Tier::kDevice);
    if (copy.page_users++ > 0) break;
    copy.page = static_cast<int64_t>(room.pages[part->blocks - 1]);
    pool_.CachePage(Page{copy.page});
    device_bytes_ += context_.models[prefix.model].page_bytes;
  }
  EndUse(prefix);
}

void CacheEntries::AbortWrite(Prefix& prefix) {
  FreeSlot(prefix, Tier::kDevice);
  EndUse(prefix);
}

double CacheEntries::Priority(const Prefix& prefix) const {
  const Prefix* shorter = prefix.parent;
  while (shorter->blocks > 0 && !Has(*shorter)) shorter = shorter->parent;
  const int64_t blocks = prefix.blocks - shorter->blocks;
  const ModelPlan& model = context_.models[prefix.model];
  return prefix.last_used + static_cast<double>(blocks) /
                                static_cast<double>(model.slot_bytes + blocks * model.page_bytes);
}

void CacheEntries::Rank(Prefix& prefix) {
  if (!Has(prefix)) return;
  prefix.rank = {Priority(prefix), ++rankings_};
  for (const Tier tier : kCacheTiers) {
    if (Has(prefix, tier)) unused_[static_cast<int>(tier)].emplace(prefix.rank, &prefix);
  }
}

void CacheEntries::Unrank(const Prefix& prefix) {
  for (Ranking& ranking : unused_) ranking.erase(prefix.rank);
}

// An entry's value rises when the next shorter entry is dropped. Priorities are updated for that
// lazily, here.
Prefix* CacheEntries::LeastValuable(Tier tier) {
  for (const Ranking& ranking = unused_[static_cast<int>(tier)]; !ranking.empty();) {
    Prefix& prefix = *ranking.begin()->second;
    if (Priority(prefix) <= prefix.rank.first) return &prefix;
    Unrank(prefix);
    Rank(prefix);
  }
  return nullptr;
}

bool CacheEntries::Reclaim() {
  Prefix* prefix = LeastValuable(Tier::kDevice);
  if (prefix == nullptr) return CancelOffload();
  Drop(*prefix, Tier::kDevice);
  return true;
}

bool CacheEntries::CancelOffload() {
  if (!std::exchange(waiting_offload_, std::nullopt)) return false;
  Prefix& prefix = *std::exchange(offloading_, nullptr);
  FreePages(prefix, Tier::kHost);
  FreeSlot(prefix, Tier::kHost);
  Release(prefix);
  return true;
}

void CacheEntries::Trim() {
  while (tree_.size() > kMaxBlocks && !unused_[static_cast<int>(Tier::kHost)].empty()) {
    Drop(*LeastValuable(Tier::kHost), Tier::kHost);
  }
  while (tree_.size() > kMaxBlocks && Reclaim()) {
  }

  while (offloading_ == nullptr && pool_.free_bytes() < context_.limits.state_pool_bytes / 16) {
    Prefix* prefix = LeastValuable(Tier::kDevice);
    if (prefix == nullptr) return;
    if (context_.stopping || Has(*prefix, Tier::kHost) || !ReserveOnHost(*prefix)) {
      Drop(*prefix, Tier::kDevice);
    }
  }
}

bool CacheEntries::ReserveOnHost(Prefix& prefix) {
  const ModelPlan& model = context_.models[prefix.model];
  if (model.OffloadedBytes(PagesOf(prefix)) > host_.capacity()) return false;
  const std::optional<int64_t> slot = AllocateOnHost(model.offloaded_bytes);
  if (!slot) return false;
  PrefixTree::Hold(prefix);
  CopyOf(prefix, Tier::kHost).slot = slot;
  ExportJob job{
      .model = prefix.model,
      .states = {
          {.slot = DeviceSlot(prefix), .state = HostSlot(prefix), .position = prefix.tokens()}}};

  // Making room may free the pages of shorter prefixes, so each is looked at only in its turn.
  for (Prefix* part = &prefix; PagesOf(*part) > 0; part = part->parent) {
    Prefix::Copy& copy = CopyOf(*part, Tier::kHost);
    if (copy.page_users == 0) {
      const std::optional<int64_t> page = AllocateOnHost(model.page_bytes);
      if (!page) {
        FreePages(prefix, Tier::kHost, part->blocks);
        FreeSlot(prefix, Tier::kHost);
        return false;
      }
      copy.page = *page;
      job.pages.push_back({.page = *DevicePage(*part), .host = HostPage(*part)});
    }
    if (copy.page_users++ > 0) break;
  }
  Hold(prefix);
  offloading_ = &prefix;
  waiting_offload_ = std::move(job);
  return true;
}

std::optional<int64_t> CacheEntries::AllocateOnHost(int64_t bytes) {
  while (!host_.CanAllocate(bytes)) {
    Prefix* prefix = LeastValuable(Tier::kHost);
    if (prefix == nullptr) return std::nullopt;
    Drop(*prefix, Tier::kHost);
  }
  return host_.Allocate(bytes);
}

ExportJob CacheEntries::StartOffload() { return *std::exchange(waiting_offload_, std::nullopt); }

void CacheEntries::FinishOffload() {
  Prefix& prefix = *std::exchange(offloading_, nullptr);
  CopyOf(prefix, Tier::kHost).ready = true;
  Release(prefix);
  if (prefix.users == 0) Drop(prefix, Tier::kDevice);
}

void CacheEntries::Drop(Prefix& prefix, Tier tier) {
  floor_ = std::max(floor_, prefix.rank.first);
  unused_[static_cast<int>(tier)].erase(prefix.rank);
  CopyOf(prefix, tier).ready = false;
  if (!Has(prefix)) --entries_;
  FreePages(prefix, tier);
  FreeSlot(prefix, tier);
}

// This may destroy the prefix.
void CacheEntries::FreeSlot(Prefix& prefix, Tier tier) {
  const ModelPlan& model = context_.models[prefix.model];
  const int64_t slot = *std::exchange(CopyOf(prefix, tier).slot, std::nullopt);
  if (tier == Tier::kHost) {
    host_.Free(slot, model.offloaded_bytes);
  } else {
    pool_.FreeSlot(prefix.model, Slot{slot});
    device_bytes_ -= model.slot_bytes;
  }
  tree_.Release(prefix);
}

void CacheEntries::FreePages(Prefix& prefix, Tier tier, int64_t first_page) {
  const int64_t page_bytes = context_.models[prefix.model].page_bytes;
  for (Prefix* part = &prefix; PagesOf(*part) > first_page; part = part->parent) {
    Prefix::Copy& copy = CopyOf(*part, tier);
    if (--copy.page_users > 0) return;
    if (tier == Tier::kHost) {
      host_.Free(copy.page, page_bytes);
    } else {
      pool_.UncachePage(prefix.model, Page{copy.page});
      device_bytes_ -= page_bytes;
    }
  }
}

void CacheEntries::Count(SchedulerStats& stats) const {
  stats.prefix_cache_entries = entries_;
  stats.prefix_cache_device_bytes = device_bytes_;
  stats.prefix_cache_host_bytes = host_.used();
}

}  // namespace rondo
