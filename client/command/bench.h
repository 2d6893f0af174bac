// `rondo bench`: for operators and layers, an open-loop load generator.
//
// A caller is a thread with a stream and a few sessions. Its arrival times are a Poisson process,
// seeded in advance and blind to the replies. It has one arrival in flight, as a real session has,
// so a slow reply delays those behind it, and since latency counts from the scheduled time, that
// delay is measured and not omitted.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "client/command/remote.h"

namespace rondo::command {

struct Workload {
  int sessions;
  double rate;     // Appends a second over all sessions. With 0, each reply triggers the next.
  int64_t tokens;  // In each append.
  int sessions_per_message = 1;
};

struct BenchArguments {
  Workload decode{.sessions = 16, .rate = 500, .tokens = 1};
  Workload prefill{.sessions = 2, .rate = 4, .tokens = 256};
  int connections = 4;
  double seconds = 5;
  bool paced = false;  // A flag was given that means nothing for a language model.

  // Only for a language model.
  int64_t prompt_tokens = 16;  // Of each session that generates.
  client::Sampling sampling;
};

absl::Status Bench(const Target& target, const BenchArguments& arguments);

// What Bench does for a language model: see generation_bench.cc.
absl::Status BenchGeneration(const Remote& remote, std::span<const client::Client> connections,
                             const BenchArguments& arguments);

}  // namespace rondo::command
