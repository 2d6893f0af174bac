#include "server/core/state/offload_space.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "server/backend/backend.h"

namespace rondo {

OffloadSpace::OffloadSpace(std::span<const ModelPlan> models, const Limits& limits, bool has_disk)
    : models_(models),
      disk_capacity_(has_disk ? limits.disk_tier_bytes : 0),
      host_(limits.host_tier_bytes, kStagingAlignment) {}

bool OffloadSpace::Reserve(std::optional<Reservation>& reservation, int model, int64_t pages,
                           bool may_use_disk) {
  Reservation fresh{.model = model};
  Reservation& grown = reservation ? *reservation : fresh;
  if (!GrowOnHost(grown, pages) && !(may_use_disk && GrowOnDisk(grown, pages))) return false;
  if (reservation) {
    RemoveHeadroom(reservation->model, reservation->pages);
  } else {
    reservation = std::move(fresh);
  }
  reservation->pages = pages;
  AddHeadroom(model, pages);
  return true;
}

Reservation OffloadSpace::ReserveOnDisk(int model, int64_t pages) {
  Reservation reservation{.model = model, .pages = pages};
  SetDiskBytes(reservation, models_[model].OffloadedBytes(pages));
  AddHeadroom(reservation.model, pages);
  return reservation;
}

void OffloadSpace::Shrink(Reservation& reservation, int64_t pages, Tier state) {
  if (pages != reservation.pages) {
    RemoveHeadroom(reservation.model, reservation.pages);
    reservation.pages = pages;
    AddHeadroom(reservation.model, pages);
  }
  if (state != Tier::kDisk && reservation.fits_on_host()) {
    FreeHostPages(reservation, pages);
    return SetDiskBytes(reservation, 0);
  }
  FreeHost(reservation);
  SetDiskBytes(reservation, models_[reservation.model].OffloadedBytes(pages));
}

void OffloadSpace::Free(std::optional<Reservation>& reservation) {
  if (!reservation) return;
  FreeHost(*reservation);
  SetDiskBytes(*reservation, 0);
  RemoveHeadroom(reservation->model, reservation->pages);
  reservation.reset();
}

bool OffloadSpace::MoveToHost(Reservation& reservation) {
  if (!GrowOnHost(reservation, reservation.pages)) return false;
  SetDiskBytes(reservation, 0);
  return true;
}

bool OffloadSpace::MoveToDisk(Reservation& reservation) {
  if (!GrowOnDisk(reservation, reservation.pages)) return false;
  FreeHost(reservation);
  return true;
}

int64_t OffloadSpace::Headroom(const std::optional<Reservation>& except) const {
  auto largest = headroom_.rbegin();
  if (largest == headroom_.rend()) return 0;
  if (except && *largest == models_[except->model].BytesToRestore(except->pages)) ++largest;
  return largest == headroom_.rend() ? 0 : *largest;
}

bool OffloadSpace::GrowOnHost(Reservation& reservation, int64_t pages) {
  const ModelPlan& model = models_[reservation.model];
  const bool had_slot = reservation.host_slot.has_value();
  const int64_t had_pages = std::ssize(reservation.host_pages);
  if ((pages - had_pages) * model.page_bytes > free_host_bytes()) return false;
  if (!had_slot) reservation.host_slot = host_.Allocate(model.offloaded_bytes);
  if (!reservation.host_slot) return false;

  while (std::ssize(reservation.host_pages) < pages) {
    const std::optional<int64_t> offset = host_.AllocateLast(model.page_bytes);
    if (!offset) {
      had_slot ? FreeHostPages(reservation, had_pages) : FreeHost(reservation);
      return false;
    }
    reservation.host_pages.push_back(*offset);
  }
  return true;
}

bool OffloadSpace::GrowOnDisk(Reservation& reservation, int64_t pages) {
  const int64_t bytes = models_[reservation.model].OffloadedBytes(pages);
  if (bytes - reservation.disk_bytes > free_disk_bytes()) return false;
  SetDiskBytes(reservation, bytes);
  return true;
}

void OffloadSpace::FreeHostPages(Reservation& reservation, int64_t pages_to_keep) {
  std::vector<int64_t>& pages = reservation.host_pages;
  for (; std::ssize(pages) > pages_to_keep; pages.pop_back()) {
    host_.Free(pages.back(), models_[reservation.model].page_bytes);
  }
}

void OffloadSpace::FreeHost(Reservation& reservation) {
  FreeHostPages(reservation, 0);
  if (const auto offset = std::exchange(reservation.host_slot, std::nullopt)) {
    host_.Free(*offset, models_[reservation.model].offloaded_bytes);
  }
}

void OffloadSpace::SetDiskBytes(Reservation& reservation, int64_t bytes) {
  disk_used_ += bytes - std::exchange(reservation.disk_bytes, bytes);
}

void OffloadSpace::AddHeadroom(int model, int64_t pages) {
  if (const int64_t bytes = models_[model].BytesToRestore(pages)) headroom_.insert(bytes);
}

void OffloadSpace::RemoveHeadroom(int model, int64_t pages) {
  if (const int64_t bytes = models_[model].BytesToRestore(pages))
    headroom_.erase(headroom_.find(bytes));
}

bool OffloadSpace::CouldHold(int model, int64_t pages) const {
  return models_[model].OffloadedBytes(pages) <= std::max(host_.capacity(), disk_capacity_);
}

}  // namespace rondo
