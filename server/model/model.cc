#include "server/model/model.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace rondo {

Model::Model(std::string model_name, Operator model_op)
    : name(std::move(model_name)),
      op(std::move(model_op)),
      inputs(InputTensors(op.spec)),
      output_shape(OutputShape(op.spec)),
      input_bytes(InputBytesPerToken(op.spec)),
      output_bytes(OutputBytesPerToken(op.spec)) {}

std::string DescribeShape(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace rondo
