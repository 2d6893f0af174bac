#include "server/core/state/placement.h"

#include <iterator>
#include <utility>

namespace rondo {
namespace {

template <typename T>
T PopBack(std::vector<T>& items) {
  const T item = items.back();
  items.pop_back();
  return item;
}

}  // namespace

Placement::Placement(std::span<const ModelPlan> models, const Limits& limits, bool has_disk)
    : models_(models),
      pool_capacity_(limits.state_pool_bytes),
      host_capacity_(limits.host_tier_bytes),
      disk_capacity_(has_disk ? limits.disk_tier_bytes : 0),
      pool_(pool_capacity_),
      host_(host_capacity_) {
  for (int model = 0; model < std::ssize(models); ++model) {
    transit_.push_back({.slots = SetAside(model, models[model].transit_slots)});
  }
}

std::vector<Slot> Placement::ReserveSpares(int model) {
  return SetAside(model, models_[model].spare_slots);
}

std::vector<Slot> Placement::SetAside(int model, int64_t count) {
  std::vector<Slot> slots(count);
  for (Slot& slot : slots) slot = Slot{pool_.Allocate(models_[model].slot_bytes).value()};
  spare_bytes_ += count * models_[model].slot_bytes;
  return slots;
}

std::optional<Berth> Placement::Place(int model) {
  if (OwesRoomToDisk(models_[model])) return std::nullopt;
  if (const auto offset = pool_.Allocate(models_[model].slot_bytes)) {
    return Berth{.slot = Slot{*offset}};
  }
  if (const auto home = NewHome(model, /*may_use_disk=*/true)) return Berth{.home = home};
  return std::nullopt;
}

// A restart finds every session on the disk, perhaps far beyond its budget. The room that the
// excess had in the other tiers is still theirs, or each restart would let in more sessions.
bool Placement::OwesRoomToDisk(const ModelPlan& model) const {
  if (free_disk_bytes() >= 0) return false;
  const int64_t places =
      (pool_capacity_ - pool_.used()) / model.slot_bytes + free_host_bytes() / model.parked_bytes;
  return (places - 1) * model.parked_bytes < -free_disk_bytes();
}

Berth Placement::PlaceOnDisk(int model) {
  disk_used_ += models_[model].parked_bytes;
  return {.home = Home{.tier = Tier::kDisk}};
}

void Placement::Release(int model, Berth& berth) {
  if (berth.has_slot()) ReleaseSlot(model, berth);
  if (berth.home) FreeHome(model, *std::exchange(berth.home, std::nullopt));
}

void Placement::Lend(int model, Berth& berth) {
  berth.slot = PopBack(transit_[model].slots);
  berth.in_transit = true;
}

void Placement::FinishRestore(int model, Berth& berth) { Vacate(model, berth); }

void Placement::CancelRestore(int model, Berth& berth) { ReleaseSlot(model, berth); }

bool Placement::Refill(int model) {
  while (transit_[model].short_of_slots()) {
    const std::optional<int64_t> offset = pool_.Allocate(models_[model].slot_bytes);
    if (!offset) return true;
    Repay(model, Slot{*offset});
  }
  return false;
}

bool Placement::AssignVacatedHome(int model, Berth& berth, bool may_use_disk) {
  Transit& transit = transit_[model];
  if (!transit.short_of_slots()) return false;
  if (!transit.host_homes.empty()) {
    berth.home = {.tier = Tier::kHost, .offset = PopBack(transit.host_homes)};
  } else if (const auto better = NewHome(model, /*may_use_disk=*/false)) {
    berth.home = better;
    --transit.disk_homes;
    FreeHome(model, {.tier = Tier::kDisk});
  } else if (may_use_disk) {
    berth.home = {.tier = Tier::kDisk};
    --transit.disk_homes;
  } else {
    return false;
  }
  berth.in_transit = true;
  return true;
}

bool Placement::AssignNewHome(int model, Berth& berth, bool may_use_disk) {
  // A model that is short of transit slots needs its sessions for those.
  if (!transit_[model].short_of_slots()) berth.home = NewHome(model, may_use_disk);
  return berth.home.has_value();
}

void Placement::FinishEviction(int model, Berth& berth) { ReleaseSlot(model, berth); }

void Placement::CancelEviction(int model, Berth& berth) {
  if (berth.in_transit) return Vacate(model, berth);
  FreeHome(model, *std::exchange(berth.home, std::nullopt));
}

bool Placement::Demote(int model, Berth& berth) {
  if (free_disk_bytes() < models_[model].parked_bytes) return false;
  FreeHome(model, *berth.home);
  berth = PlaceOnDisk(model);
  return true;
}

std::optional<Home> Placement::NewHome(int model, bool may_use_disk) {
  const ModelPlan& plan = models_[model];
  if (plan.transit_slots == 0) return std::nullopt;
  if (const auto offset = host_.Allocate(plan.parked_bytes)) {
    return Home{.tier = Tier::kHost, .offset = *offset};
  }
  if (may_use_disk && free_disk_bytes() >= plan.parked_bytes) return PlaceOnDisk(model).home;
  return std::nullopt;
}

void Placement::FreeHome(int model, Home home) {
  if (home.tier == Tier::kHost) return host_.Free(home.offset, models_[model].parked_bytes);
  disk_used_ -= models_[model].parked_bytes;
}

void Placement::Vacate(int model, Berth& berth) {
  const Home home = *std::exchange(berth.home, std::nullopt);
  berth.in_transit = false;
  if (home.tier == Tier::kHost) return transit_[model].host_homes.push_back(home.offset);
  ++transit_[model].disk_homes;
}

void Placement::ReleaseSlot(int model, Berth& berth) {
  const Slot slot = std::exchange(berth.slot, kNoSlot);
  if (std::exchange(berth.in_transit, false)) return transit_[model].slots.push_back(slot);
  if (transit_[model].short_of_slots()) return Repay(model, slot);
  pool_.Free(static_cast<int64_t>(slot), models_[model].slot_bytes);
}

// A home on the disk goes first, since an eviction to the host is quicker.
void Placement::Repay(int model, Slot slot) {
  Transit& transit = transit_[model];
  transit.slots.push_back(slot);
  if (transit.disk_homes == 0) {
    return FreeHome(model, {.tier = Tier::kHost, .offset = PopBack(transit.host_homes)});
  }
  --transit.disk_homes;
  FreeHome(model, {.tier = Tier::kDisk});
}

}  // namespace rondo
