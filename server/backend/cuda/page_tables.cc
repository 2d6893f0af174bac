#include "server/backend/cuda/page_tables.h"

#include <algorithm>
#include <string_view>
#include <variant>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/latent.h"

namespace rondo::cuda {
namespace {

constexpr int64_t kMaxWorkspaceBytes = 256 << 20;  // See AttentionWorkspaceBytes.

// Forks share pages, so the pool's size is no bound on this.
int64_t MostPages(const Network& network, const BackendOptions& options) {
  return std::min(options.max_batch_runs, options.max_batch_tokens) *
         PagesFor(network.max_context_tokens);
}

}  // namespace

int64_t PageTables::MostBytes(const Network& network, const BackendOptions& options) {
  return MostPages(network, options) * int64_t{sizeof(Page)} +
         options.max_batch_tokens * int64_t{sizeof(TokenPlace)} + kMaxWorkspaceBytes;
}

absl::Status PageTables::Allocate(const Network& network, const BackendOptions& options,
                                  const Gpu& gpu) {
  for (const Stage& stage : network.stages) {
    if (const auto* attend = std::get_if<Attend>(&stage)) {
      const AttentionSpec& spec = attend->attention.spec;
      const int rows = options.max_batch_tokens;
      workspace_bytes_ = std::max<size_t>(
          workspace_bytes_, spec.latent_dim > 0 ? LatentAttentionWorkspaceBytes(spec, rows)
                                                : AttentionWorkspaceBytes(spec, gpu, rows));
    }
  }
  constexpr std::string_view kPurpose = "attention";
  ABSL_ASSIGN_OR_RETURN(workspace_, AllocateDevice<std::byte>(workspace_bytes_, kPurpose));
  ABSL_RETURN_IF_ERROR(pages_.Allocate(MostPages(network, options), kPurpose));
  return places_.Allocate(options.max_batch_tokens, kPurpose);
}

std::array<Transfer, 2> PageTables::Plan(std::span<const TokenRun> runs, int rows) {
  pages_.Clear();
  places_.Clear();
  prefills_.clear();
  for (const TokenRun& run : runs) {
    if (run.num_tokens == 0) continue;
    const TokenPlace first = {pages_.device() + pages_.size(), static_cast<int32_t>(run.position)};
    pages_.Add(run.pages.first(PagesFor(run.position + run.num_tokens)));
    if (run.phase == Phase::kPrefill) prefills_.push_back({first, places_.size(), run.num_tokens});
    for (int token = 0; token < run.num_tokens; ++token) {
      places_.Add({first.pages, first.position + token});
    }
  }
  while (places_.size() < rows) places_.Add(TokenPlace{});
  return {pages_.Upload(), places_.Upload()};
}

}  // namespace rondo::cuda
