#include "client/command/tally.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>

#include "absl/strings/str_format.h"

namespace rondo::command {

void Tally::Add(const Tally& other) {
  latencies.insert(latencies.end(), other.latencies.begin(), other.latencies.end());
  appends += other.appends;
  tokens += other.tokens;
  refused += other.refused;
  unsent += other.unsent;
}

std::string Quantiles(std::vector<Seconds> times) {
  std::ranges::sort(times);
  std::string columns;
  for (const double quantile : {0.5, 0.9, 0.99, 0.999, 1.0}) {
    const auto rank = static_cast<size_t>(std::ceil(quantile * times.size()));
    columns += rank == 0 ? absl::StrFormat(" %8s", "-")
                         : absl::StrFormat(" %8.3f", 1e3 * times[rank - 1].count());
  }
  return columns;
}

std::string ReportHeader() {
  return absl::StrFormat("phase     appends  refused   unsent  appends/s   tokens/s%s\n",
                         kQuantilesHeader);
}

std::string ReportRow(std::string_view phase, Tally tally, Seconds elapsed) {
  return absl::StrFormat("%-7s %9d %8d %8d %10.1f %10.0f%s\n", phase, tally.appends, tally.refused,
                         tally.unsent, tally.appends / elapsed.count(),
                         tally.tokens / elapsed.count(), Quantiles(std::move(tally.latencies)));
}

}  // namespace rondo::command
