#pragma once

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "kernels/operator.h"
#include "rondo/v1/config.pb.h"

namespace rondo {

// A valid operator whose parameters have yet to be read.
struct OperatorSource {
  OperatorSpec spec;
  std::optional<std::filesystem::path> parameters;  // Set if the operator has any.
};

// Paths are relative to `folder`. An error starts with the key that is wrong.
absl::StatusOr<OperatorSource> ReadOperator(const v1::OperatorConfig& config,
                                            const std::filesystem::path& folder);

}  // namespace rondo
