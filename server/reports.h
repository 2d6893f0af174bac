// Log messages about start-up, and about sessions that expire, are lost or fail to move or save.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "absl/time/time.h"
#include "server/backend/backend.h"
#include "server/base/clock.h"
#include "server/config/capacity.h"
#include "server/config/config.h"
#include "server/core/stats.h"
#include "server/store/state_folder.h"

namespace rondo {

// Logs how far a long task has come: every few seconds, and at its end. One thread at a time.
class ProgressLog {
 public:
  explicit ProgressLog(const char* task) : task_(task) {}

  void Report(std::string_view model, int64_t bytes_done, int64_t bytes_total);

 private:
  const char* task_;
  absl::Time last_line_ = MonotonicNow();
};

void LogSetup(const Config& config, const Capacity& capacity, const Backend& backend);
void LogInventory(const std::filesystem::path& folder, const Inventory& inventory);

// Logs every session that expires or is lost. Of other failures, which a full disk makes by the
// thousand, it logs one a second. One thread at a time.
class StateLog {
 public:
  explicit StateLog(const Config& config) : config_(config) {}

  void Report(const StateEvent& event);

 private:
  const Config& config_;
  absl::Time last_line_ = absl::InfinitePast();
};

}  // namespace rondo
