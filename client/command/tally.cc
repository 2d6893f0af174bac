#include "client/command/tally.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "absl/strings/str_format.h"

namespace rondo::command {

void Tally::Add(const Tally& other) {
  latencies.insert(latencies.end(), other.latencies.begin(), other.latencies.end());
  appends += other.appends;
  tokens += other.tokens;
  refused += other.refused;
  unsent += other.unsent;
}

std::string ReportHeader() {
  return "phase     appends  refused   unsent  appends/s   tokens/s"
         "   p50 ms   p90 ms   p99 ms p99.9 ms   max ms\n";
}

std::string ReportRow(std::string_view phase, Tally tally, Seconds elapsed) {
  std::string row = absl::StrFormat("%-7s %9d %8d %8d %10.1f %10.0f", phase, tally.appends,
                                    tally.refused, tally.unsent, tally.appends / elapsed.count(),
                                    tally.tokens / elapsed.count());

  std::ranges::sort(tally.latencies);
  for (const double quantile : {0.5, 0.9, 0.99, 0.999, 1.0}) {
    const auto rank = static_cast<size_t>(std::ceil(quantile * tally.latencies.size()));
    row += rank == 0 ? absl::StrFormat(" %8s", "-")
                     : absl::StrFormat(" %8.3f", 1e3 * tally.latencies[rank - 1].count());
  }
  return row + "\n";
}

}  // namespace rondo::command
