// The quantised tensors of a RandomCheckpoint.
#pragma once

#include <map>
#include <random>
#include <string>

#include "server/model/quantization.h"
#include "tests/model/random_checkpoint.h"

namespace rondo::test {

// Values of `quantization_config`, by a short name: Qwen's FP8 in blocks, and compressed-tensors'
// 4-bit groups.
const std::map<std::string, std::string>& UsualQuantizations();

// The text of a config.json, with a `quantization_config` added.
std::string WithQuantization(const std::string& config, const std::string& quantization_config);

// Whether published checkpoints quantise this tensor: the matrices within layers, but for routers
// and the narrow projections of gates.
bool IsUsuallyQuantized(const std::string& name, const Shape& shape);

// Adds what stands for the weight `name`, with values that spread like uniform ones of this bound.
void AddQuantized(const std::string& name, const Shape& shape, const Quantization& quantization,
                  float bound, std::mt19937& random,
                  std::map<std::string, RandomCheckpoint::Tensor>& tensors);

}  // namespace rondo::test
