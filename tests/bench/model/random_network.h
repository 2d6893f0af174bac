#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/network.h"

namespace rondo::bench {

// The language model of a config.json, with random bf16 weights and no files. Its large matrices
// overlap in one pinned buffer, so a GPU loads them at the speed of its bus.
// `quantize` names one of the UsualQuantizations, for a config that has none.
absl::StatusOr<Network> RandomNetwork(const std::filesystem::path& config,
                                      const std::string& quantize = "");

}  // namespace rondo::bench
