#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/operator.h"

namespace rondo {

// Something that the server serves under a name, with the sizes that every request needs worked
// out once. A model's index among the server's models is its operator's index in the back end.
struct Model {
  // Requires a valid operator.
  Model(std::string model_name, Operator model_op);

  std::string name;
  Operator op;
  std::vector<InputTensor> inputs;
  Shape output_shape;   // Of one token, as are the two sizes.
  int64_t input_bytes;  // A record in staging memory, padding included.
  int64_t output_bytes;
};

// For example "[2, 128]".
std::string DescribeShape(const Shape& shape);

}  // namespace rondo
