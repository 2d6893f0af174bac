#include "server/reports.h"

#include <algorithm>
#include <map>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/base/refusal.h"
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

std::string DescribeCapacity(const Capacity& capacity, int model) {
  const ModelPlan& plan = capacity.plans[model];
  const std::string limit =
      plan.has_context_limit()
          ? absl::StrCat(", up to a max_context_tokens of ", plan.max_context_tokens)
          : "";
  if (plan.page_bytes == 0) {
    return absl::StrFormat("%d sessions fit, with %s of state each%s", capacity.sessions[model],
                           Size(plan.state_bytes), limit);
  }
  return absl::StrFormat(
      "%d sessions fit, or %d tokens, with %s of state each and %s for each token%s",
      capacity.sessions[model], capacity.tokens[model], Size(plan.state_bytes),
      Size(plan.page_bytes / kPageTokens), limit);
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
               config.platform.state_dir
                   ? Size(limits.disk_tier_bytes) + " of disk"
                   : "no disk: without a state folder they end with the server");
  for (int index = 0; index < std::ssize(config.models); ++index) {
    const Model& model = config.models[index];
    spdlog::info("model {} ({}, {}, {}): {}; decode kernel: {}; prefill kernel: {}", model.name,
                 NameOf(model.kind), model.family ? NameOf(model.family) : "attention",
                 NameOf(model.dtype), DescribeCapacity(capacity, index),
                 backend.DescribeKernel(index, Phase::kDecode),
                 backend.DescribeKernel(index, Phase::kPrefill));
    const Network* network = NetworkOf(model.program);
    if (const ModelPlan& plan = capacity.plans[index];
        plan.page_bytes > 0 && plan.max_context_tokens < network->max_context_tokens) {
      spdlog::warn(
          "model {}: max_context_tokens is {}, since the checkpoint's {} do not fit "
          "state_pool_bytes",
          model.name, plan.max_context_tokens, network->max_context_tokens);
    }
  }
}

void LogInventory(const std::filesystem::path& folder, const Inventory& inventory) {
  spdlog::info("{} holds {} sessions", folder.string(), inventory.sessions.size());
  if (const auto behind =
          std::ranges::count(inventory.sessions, false, &FolderContents::Found::current);
      behind > 0) {
    spdlog::warn("the last stop was not clean: {} sessions are back at their last save", behind);
  }
  for (const Inventory::Damaged& file : inventory.damaged) {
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

void StateLog::Report(const StateEvent& event) {
  const auto session = [&, &key = event.session] {
    return absl::StrCat("session ", Quote(key.id), " of model ", config_.models[key.model].name,
                        key.owner.empty() ? "" : " and identity " + Quote(key.owner));
  };
  if (event.kind == StateEvent::Kind::kExpire) return spdlog::info("{} has expired", session());
  if (event.kind == StateEvent::Kind::kLose) return spdlog::error("{} is lost", session());
  if (event.status.ok()) return;

  const absl::Time now = MonotonicNow();
  // Damage is always logged, as the cause of the loss that follows.
  if (!absl::IsDataLoss(event.status) && now - last_line_ < absl::Seconds(1)) return;
  last_line_ = now;
  constexpr const char* kFailures[] = {"could not be moved", "could not be saved",
                                       "keeps a file that could not be removed"};
  spdlog::error("{} {}: {}", session(), kFailures[static_cast<int>(event.kind)],
                event.status.message());
}

}  // namespace rondo
