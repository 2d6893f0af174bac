#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "kernels/network.h"

namespace rondo {

// What this process could still allocate and use: the least of what the host has available, and
// what the limits of its cgroups and of its address space leave. `root` has /proc and /sys.
int64_t FreeHostBytes(const std::filesystem::path& root = "/");

// Refuses a model whose weights would not fit a device, before the time goes into reading them.
class WeightBudget {
 public:
  using Measure = std::function<int64_t(const Network&)>;

  WeightBudget(std::string device, std::function<int64_t()> free_bytes, Measure bytes_of)
      : device_(std::move(device)),
        free_bytes_(std::move(free_bytes)),
        bytes_of_(std::move(bytes_of)) {}

  // Fails unless the network's weights fit beside those reserved earlier, none of which is on the
  // device yet.
  absl::Status Reserve(const Network& network);

 private:
  std::string device_;
  std::function<int64_t()> free_bytes_;
  Measure bytes_of_;
  int64_t reserved_ = 0;
};

}  // namespace rondo
