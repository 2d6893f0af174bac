#include "server/backend/cuda/page_tables.h"

#include <algorithm>
#include <string_view>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/latent.h"
#include "server/backend/page_counts.h"

namespace rondo::cuda {
namespace {

constexpr int64_t kMaxWorkspaceBytes = 256 << 20;  // See AttentionWorkspaceBytes.

constexpr int kAlignmentPages = kKeyAlignment / kPageTokens;

// Forks share pages, so the pool's size is no bound on this.
int64_t MostPages(const Network& network, const BackendOptions& options) {
  const int64_t runs = std::min(options.max_batch_runs, options.max_batch_tokens);
  const int64_t window_pages = WindowPages(AttentionLayersOf(network));
  if (window_pages == 0) return runs * PagesFor(network.max_context_tokens);
  return runs * (kAlignmentPages + MostPagesWithSlot(window_pages)) +
         PagesFor(options.max_batch_tokens);
}

}  // namespace

int64_t PageTables::MostBytes(const Network& network, const BackendOptions& options) {
  return MostPages(network, options) * int64_t{sizeof(Page)} +
         options.max_batch_tokens * int64_t{sizeof(TokenPlace)} + kMaxWorkspaceBytes;
}

absl::Status PageTables::Allocate(const Network& network, const BackendOptions& options,
                                  const Gpu& gpu) {
  const std::vector<AttentionSpec> layers = AttentionLayersOf(network);
  for (const AttentionSpec& spec : layers) {
    const int rows = options.max_batch_tokens;
    workspace_bytes_ = std::max<size_t>(
        workspace_bytes_, spec.latent_dim > 0 ? LatentAttentionWorkspaceBytes(spec, rows)
                                              : AttentionWorkspaceBytes(spec, gpu, rows));
  }
  window_pages_ = WindowPages(layers);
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
    const TokenPlace first = AddTable(run);
    if (run.phase == Phase::kPrefill) prefills_.push_back({first, places_.size(), run.num_tokens});
    for (int token = 0; token < run.num_tokens; ++token) {
      places_.Add({first.pages, first.position + token});
    }
  }
  while (places_.size() < rows) places_.Add(TokenPlace{});
  return {pages_.Upload(), places_.Upload()};
}

// With a window, a table leaves out the pages that no token sees. Kernels still read those back to
// a multiple of kKeyAlignment, and need finite values there, so the window's first page, which is
// full, stands in for them.
TokenPlace PageTables::AddTable(const TokenRun& run) {
  const int64_t first_seen = PageCounts::At(run.position, 0, window_pages_).dropped;
  const int64_t first_read = first_seen / kAlignmentPages * kAlignmentPages;
  const Page* table = pages_.device() + pages_.size() - first_read;
  const std::span seen = run.pages.subspan(first_seen - run.first_page,
                                           PagesFor(run.position + run.num_tokens) - first_seen);
  for (int64_t page = first_read; page < first_seen; ++page) pages_.Add(seen.front());
  pages_.Add(seen);
  return {table, static_cast<int32_t>(run.position)};
}

}  // namespace rondo::cuda
