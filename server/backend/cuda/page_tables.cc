#include "server/backend/cuda/page_tables.h"

#include <algorithm>
#include <string_view>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/latent.h"

namespace rondo::cuda {
namespace {

constexpr int64_t kMaxWorkspaceBytes = 256 << 20;  // See AttentionWorkspaceBytes.

constexpr int kAlignmentPages = kKeyAlignment / kPageTokens;

constexpr std::string_view kAttention = "attention";

// The most entries of a batch's two tables, or 0 for one that no layer needs.
struct TableSizes {
  TableSizes(const Network& network, const BackendOptions& options) {
    const int64_t runs = std::min(options.max_batch_runs, options.max_batch_tokens);
    for (const AttentionSpec& layer : AttentionLayersOf(network)) {
      if (layer.window == 0) {
        // Forks share pages, so the pool's size is no bound on this.
        pages = runs * PagesFor(network.max_context_tokens);
      } else {
        const int64_t of_run = kAlignmentPages + PagesFor(layer.window) + kMaxTailPages;
        rings = std::max(rings, runs * of_run + PagesFor(options.max_batch_tokens));
      }
    }
  }

  int64_t pages = 0;
  int64_t rings = 0;
};

}  // namespace

int64_t PageTables::MostBytes(const Network& network, const BackendOptions& options) {
  const TableSizes sizes(network, options);
  return (sizes.pages + sizes.rings) * int64_t{sizeof(Page)} +
         options.max_batch_tokens * int64_t{2 * sizeof(TokenPlace)} + kMaxWorkspaceBytes;
}

absl::Status PageTables::Allocate(const Network& network, const BackendOptions& options,
                                  const Gpu& gpu) {
  const int rows = options.max_batch_tokens;
  for (const AttentionSpec& spec : AttentionLayersOf(network)) {
    workspace_bytes_ = std::max<size_t>(
        workspace_bytes_, spec.latent_dim > 0 ? LatentAttentionWorkspaceBytes(spec, rows)
                                              : AttentionWorkspaceBytes(spec, gpu, rows));
  }
  ABSL_ASSIGN_OR_RETURN(workspace_, AllocateDevice<std::byte>(workspace_bytes_, kAttention));
  const TableSizes sizes(network, options);
  if (sizes.pages > 0) {
    ABSL_RETURN_IF_ERROR(pages_.emplace().Allocate(sizes.pages, rows));
  }
  return sizes.rings > 0 ? rings_.emplace().Allocate(sizes.rings, rows) : absl::OkStatus();
}

absl::Status PageTables::Table::Allocate(int64_t most_pages, int most_rows) {
  ABSL_RETURN_IF_ERROR(pages.Allocate(most_pages, kAttention));
  return places.Allocate(most_rows, kAttention);
}

std::vector<Transfer> PageTables::Plan(std::span<const TokenRun> runs, const WindowPlan& windows,
                                       int rows) {
  std::vector<Transfer> uploads;
  const auto fill = [&](Table& table, auto pages_of) {
    table.pages.Clear();
    table.places.Clear();
    table.prefills.clear();
    for (size_t i = 0; i < runs.size(); ++i) {
      if (runs[i].num_tokens > 0) table.Add(runs[i], pages_of(i));
    }
    while (table.places.size() < rows) table.places.Add(TokenPlace{});
    uploads.insert(uploads.end(), {table.pages.Upload(), table.places.Upload()});
  };
  if (pages_) {
    fill(*pages_, [&](size_t i) {
      const TokenRun& run = runs[i];
      return WindowPlan::Table{0, run.pages.first(PagesFor(run.position + run.num_tokens))};
    });
  }
  if (rings_) fill(*rings_, [&](size_t i) { return windows.TableOf(i); });
  return uploads;
}

// A window's table leaves out the pages that no token sees. Kernels still read those back to a
// multiple of kKeyAlignment, and need finite values there, so the window's first page, which is
// full, stands in for them.
void PageTables::Table::Add(const TokenRun& run, const WindowPlan::Table& seen) {
  const int64_t first_read = seen.first_page / kAlignmentPages * kAlignmentPages;
  const TokenPlace first = {pages.device() + pages.size() - first_read,
                            static_cast<int32_t>(run.position)};
  for (int64_t page = first_read; page < seen.first_page; ++page) pages.Add(seen.pages.front());
  pages.Add(seen.pages);

  if (run.phase == Phase::kPrefill) prefills.push_back({first, places.size(), run.num_tokens});
  for (int token = 0; token < run.num_tokens; ++token) {
    places.Add({first.pages, first.position + token});
  }
}

}  // namespace rondo::cuda
