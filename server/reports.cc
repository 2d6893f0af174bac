#include "server/reports.h"

#include <algorithm>
#include <map>
#include <string>

#include "absl/strings/str_format.h"
#include "server/core/refusal.h"
#include "spdlog/spdlog.h"

namespace rondo {
namespace {

// For example "2.5 GiB".
std::string Size(int64_t bytes) {
  const auto in = [bytes](int64_t unit, const char* name) {
    return absl::StrFormat("%.4g %s", static_cast<double>(bytes) / static_cast<double>(unit), name);
  };
  if (bytes >= kGiB) return in(kGiB, "GiB");
  return bytes >= kMiB ? in(kMiB, "MiB") : in(1024, "KiB");
}

}  // namespace

void ProgressLog::Report(std::string_view model, int64_t bytes_done, int64_t bytes_total) {
  const absl::Time now = MonotonicNow();
  if (bytes_done < bytes_total && now - last_line_ < absl::Seconds(2)) return;
  last_line_ = now;
  spdlog::info("model {}: {}: {} of {}", model, task_, Size(bytes_done), Size(bytes_total));
}

void LogSetup(const Config& config, const Capacity& capacity, const Backend& backend) {
  const Limits& limits = config.limits;
  spdlog::info("rondo-server {} on device {}, with a state pool of {}", RONDO_VERSION,
               backend.DescribeDevice(), Size(limits.state_pool_bytes));
  spdlog::info("idle sessions may move to {} of host memory and {}", Size(limits.host_tier_bytes),
               config.platform.state_dir ? Size(limits.disk_tier_bytes) + " of disk"
                                         : "no disk: without --state-dir they end with the server");
  for (int index = 0; index < std::ssize(config.models); ++index) {
    const Model& model = config.models[index];
    spdlog::info(
        "model {} ({}, {}, {}): {} sessions fit, with {} of state each; decode kernel: {}; "
        "prefill kernel: {}",
        model.name, NameOf(model.kind), NameOf(model.family), NameOf(model.dtype),
        capacity.sessions[index], Size(StateBytes(model.program)),
        backend.DescribeKernel(index, Phase::kDecode),
        backend.DescribeKernel(index, Phase::kPrefill));
  }
}

void LogInventory(const std::filesystem::path& folder, const Inventory& inventory) {
  spdlog::info("{} holds {} sessions", folder.string(), inventory.sessions.size());
  if (const auto behind = std::ranges::count(inventory.sessions, false, &Inventory::Found::current);
      behind > 0) {
    spdlog::warn("the last stop was not clean: {} sessions are back at their last save", behind);
  }
  for (const Inventory::Unreadable& file : inventory.unreadable) {
    spdlog::error("the session in {} is lost: {}", (folder / file.file).string(),
                  file.cause.message());
  }
  std::map<std::string_view, int64_t> foreign;
  for (const Inventory::Foreign& file : inventory.foreign) ++foreign[file.model];
  for (const auto& [model, count] : foreign) {
    spdlog::warn("leaving {} files alone: their model {} is not served, or has other weights now",
                 count, Quote(model));
  }
}

void FailureLog::Report(const StateEvent& event) {
  if (event.status.ok()) return;
  const bool lost = absl::IsDataLoss(event.status);
  const absl::Time now = MonotonicNow();
  if (!lost && now - last_line_ < absl::Seconds(1)) return;
  last_line_ = now;
  constexpr const char* kFailures[] = {"could not be moved", "could not be saved",
                                       "keeps a file that could not be removed"};
  const SessionKey& key = event.session;
  spdlog::error("session {} of model {}{} {}: {}", Quote(key.id), config_.models[key.model].name,
                key.owner.empty() ? "" : " and identity " + Quote(key.owner),
                lost ? "is lost" : kFailures[static_cast<int>(event.kind)], event.status.message());
}

}  // namespace rondo
