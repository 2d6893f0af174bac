#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "kernels/operator.h"
#include "rondo/v1/config.pb.h"

namespace rondo {

// A valid operator, with its parameters read from a path relative to `folder`. An error starts with
// the key that is wrong.
absl::StatusOr<Operator> ReadOperator(const v1::OperatorConfig& config,
                                      const std::filesystem::path& folder);

}  // namespace rondo
