// What became of the appends of one workload, and its row in the report.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace rondo::command {

using Seconds = std::chrono::duration<double>;

struct Tally {
  void Add(const Tally& other);

  std::vector<Seconds> latencies;  // One for each arrival that was served.
  int64_t appends = 0;             // Committed.
  int64_t tokens = 0;
  int64_t refused = 0;
  int64_t unsent = 0;  // Due before the end, but still behind an earlier append.
};

inline constexpr std::string_view kQuantilesHeader =
    "   p50 ms   p90 ms   p99 ms p99.9 ms   max ms";
std::string Quantiles(std::vector<Seconds> times);

std::string ReportHeader();
std::string ReportRow(std::string_view phase, Tally tally, Seconds elapsed);

}  // namespace rondo::command
