// The benchmark's cases. peers.py has the same groups, under the same names.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/operator.h"

namespace rondo::bench {

struct Case {
  std::string group;
  std::string name;
  std::string label = "rondo";
  OperatorSpec spec;
  std::vector<int> lengths;  // One for each session.
  bool draft = false;
  std::optional<int> spans;  // Forced, in the sweep of splits.
};

std::vector<Case> AllCases();

// The bytes moved by reading every input and writing every output once, state included.
int64_t LeastBytes(const Case& c);

}  // namespace rondo::bench
