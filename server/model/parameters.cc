#include "server/model/parameters.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "safetensors/safetensors.h"
#include "server/model/model.h"

namespace rondo {
namespace {

template <typename... Pieces>
absl::Status BadTensor(const std::filesystem::path& path, std::string_view name,
                       const Pieces&... problem) {
  return absl::InvalidArgumentError(
      absl::StrCat(path.string(), ": tensor '", name, "' ", problem...));
}

}  // namespace

absl::StatusOr<OperatorParameters> LoadParameters(const OperatorSpec& spec,
                                                  const std::filesystem::path& path) {
  const absl::StatusOr<safetensors::File> file = safetensors::File::Open(path);
  if (!file.ok()) return file.status();

  const std::vector<ParameterTensor> expected = ParameterTensors(spec);
  OperatorParameters parameters;
  for (const ParameterTensor& parameter : expected) {
    const absl::StatusOr<safetensors::Tensor> tensor = file->Find(parameter.name);
    if (!tensor.ok()) return tensor.status();
    const std::optional<DType> dtype = tensor->dtype.AsDType();
    if (!dtype) {
      return BadTensor(path, parameter.name, "is ", tensor->dtype.name(), ", not BF16, F16 or F32");
    }
    if (tensor->shape != parameter.shape) {
      return BadTensor(path, parameter.name, "has shape ", DescribeShape(tensor->shape), ", not ",
                       DescribeShape(parameter.shape));
    }
    for (int64_t index = 0; index < NumElements(parameter.shape); ++index) {
      const float value = LoadElement(*dtype, tensor->data.data(), index);
      if (!std::isfinite(value)) {
        return BadTensor(path, parameter.name, "is not finite: ", value, " at index ", index);
      }
      if (parameter.values == &OperatorParameters::a_log && std::isinf(std::exp(value))) {
        return BadTensor(path, parameter.name, "has ", value, " at index ", index,
                         ", whose exponential overflows");
      }
      (parameters.*parameter.values).push_back(value);
    }
  }

  for (const auto& [name, tensor] : file->tensors()) {
    if (std::ranges::find(expected, name, &ParameterTensor::name) == expected.end()) {
      return BadTensor(path, name, "is not a parameter of this operator");
    }
  }
  return parameters;
}

}  // namespace rondo
