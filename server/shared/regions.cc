#include "server/shared/regions.h"

#include <iterator>
#include <utility>
#include <vector>

#include "server/base/descriptor_limits.h"

namespace rondo {
namespace {

constexpr size_t kMaxNameBytes = 256;
constexpr int kSweepsUntilUnmapped = 5;

}  // namespace

Regions::Regions(bool enabled, DeviceMemory* device)
    : enabled_(enabled),
      device_(device),
      device_staging_(device != nullptr ? device->staging() : std::span<std::byte>()) {}

std::optional<Refusal> Regions::CheckEnabled() const {
  if (enabled_) return std::nullopt;
  return Refuse(Reason::kBadRequest, "shared memory is off: start the server with --shared-memory");
}

std::optional<Refusal> Regions::Register(std::string_view owner, const Request& request) {
  if (auto refusal = CheckEnabled()) return refusal;
  const auto bad = [&](const auto&... problem) {
    return Refuse(Reason::kBadRequest, "cannot register region ", Quote(request.name), ": ",
                  problem...);
  };
  if (request.name.empty() || request.name.size() > kMaxNameBytes) {
    return bad("its name must have 1 to ", kMaxNameBytes, " bytes");
  }
  if (!std::in_range<int64_t>(request.offset) || !std::in_range<int64_t>(request.bytes)) {
    return bad("its offset or its size is beyond any memory");
  }
  if (!request.key && device_ == nullptr) return bad("this server is not using a GPU");

  Region::Extent extent = {.key = std::string(request.key.value_or("")),
                           .offset = static_cast<int64_t>(request.offset),
                           .bytes = static_cast<int64_t>(request.bytes)};
  const absl::StatusOr<std::shared_ptr<Region>> opened =
      request.key ? Region::OpenSystem(std::move(extent))
                  : Region::OpenCuda(*device_, request.ipc_handle, std::move(extent));
  if (!opened.ok()) return bad(opened.status().message());

  Entry replaced;  // Closing it may be slow, so it outlasts the lock.
  const std::lock_guard lock(mutex_);
  int others = 0;
  for (const auto& [holder, regions] : by_owner_) {
    for (const auto& [name, entry] : regions) {
      if (holder != owner || name != request.name) ++others;
      if (entry.memory_id != (*opened)->memory_id()) continue;
      if (holder != owner) return bad("another identity has registered this memory");
      if (entry.region != nullptr) (*opened)->ShareWith(*entry.region);
    }
  }
  if (const int limit = DescriptorLimits::OfProcess().regions; others >= limit) {
    return Refuse(Reason::kOverloaded, "the server's limit on open files allows only ", limit,
                  " regions");
  }
  Entries& named = by_owner_[std::string(owner)];
  if (named.size() == kMaxOfIdentity) MapAllAgain(named);
  if (named.size() == kMaxOfIdentity && !named.contains(request.name)) {
    return Refuse(Reason::kTooLarge, "a caller may have at most ", kMaxOfIdentity,
                  " regions: unregister one first");
  }
  replaced = std::exchange(named[std::string(request.name)],
                           {.region = *opened,
                            .extent = (*opened)->extent(),
                            .memory_id = (*opened)->memory_id(),
                            .ipc_handle = std::string(request.key ? "" : request.ipc_handle)});
  return std::nullopt;
}

void Regions::ReleaseAbandoned() {
  std::vector<std::shared_ptr<const Region>> released;  // They outlast the lock.
  const std::lock_guard lock(mutex_);
  for (auto& [owner, named] : by_owner_) {
    for (auto next = named.begin(); next != named.end();) {
      const auto place = next++;
      Entry& entry = place->second;
      if (entry.region == nullptr) continue;
      if (!entry.ipc_handle.empty()) {
        if (++entry.idle_sweeps >= kSweepsUntilUnmapped)
          released.push_back(std::move(entry.region));
      } else if (entry.region->IsAbandoned()) {
        released.push_back(named.extract(place).mapped().region);
      }
    }
  }
}

bool Regions::MapAgain(Entry& entry) const {
  if (entry.region == nullptr) {
    entry.region = Region::OpenCuda(*device_, entry.ipc_handle, entry.extent).value_or(nullptr);
  }
  return entry.region != nullptr;
}

void Regions::MapAllAgain(Entries& entries) const {
  for (auto next = entries.begin(); next != entries.end();) {
    next = MapAgain(next->second) ? std::next(next) : entries.erase(next);
  }
}

void Regions::Unregister(std::string_view owner, std::string_view name) {
  Entries::node_type removed;
  const std::lock_guard lock(mutex_);
  if (const auto named = by_owner_.find(owner); named != by_owner_.end()) {
    removed = named->second.extract(std::string(name));
  }
}

std::optional<Refusal> Regions::Find(std::string_view owner, std::string_view name,
                                     std::shared_ptr<const Region>& region) {
  if (auto refusal = CheckEnabled()) return refusal;
  const std::lock_guard lock(mutex_);
  if (const auto named = by_owner_.find(owner); named != by_owner_.end()) {
    if (const auto found = named->second.find(name); found != named->second.end()) {
      if (MapAgain(found->second)) {
        found->second.idle_sweeps = 0;
        region = found->second.region;
        return std::nullopt;
      }
      named->second.erase(found);
    }
  }
  return Refuse(Reason::kUnknownRegion, "no region is registered as ", Quote(name));
}

Regions::Named Regions::List(std::string_view owner) {
  Named regions;
  const std::lock_guard lock(mutex_);
  if (const auto named = by_owner_.find(owner); named != by_owner_.end()) {
    MapAllAgain(named->second);
    for (const auto& [name, entry] : named->second) regions.emplace(name, entry.region);
  }
  return regions;
}

}  // namespace rondo
