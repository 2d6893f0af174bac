#pragma once

#include <vector>

#include "server/model/model.h"

namespace rondo {

// What a server without a config serves: `example-kda` and `example-ssd`, two small bf16 operators
// whose parameters come from a formula.
std::vector<Model> ExampleModels();

}  // namespace rondo
