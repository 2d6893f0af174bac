#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "kernels/operator.h"

namespace rondo {

// Reads a safetensors file that holds exactly ParameterTensors(spec), in any float type. An error
// names the tensor that is missing, unexpected, misshapen or out of range.
absl::StatusOr<OperatorParameters> LoadParameters(const OperatorSpec& spec,
                                                  const std::filesystem::path& path);

}  // namespace rondo
