// What a checkpoint's settings say of its quantised weights. Which tensors are quantised shows in
// the tensors themselves, since the settings' lists of exceptions are often incomplete.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/matrix.h"
#include "server/model/settings.h"

namespace rondo {

// One way in which a tensor may be quantised.
struct QuantizationScheme {
  static constexpr int64_t kAll = int64_t{1} << 32;

  Encoding encoding = Encoding::kFp8;
  int64_t tile_rows = kAll;  // With tile_columns, the tile that one scale covers.
  int64_t tile_columns = kAll;
  bool has_zero_points = false;
};

struct Quantization {
  std::vector<QuantizationScheme> schemes;  // None, if the checkpoint is not quantised.
  DType dtype = DType::kBf16;               // The dtype that the model is meant to run in.
};

// From config.json. Errors go to its status, and name any format that is not supported.
Quantization ReadQuantization(const Settings& config);

// From ModelOpt's settings, which may also be a file of their own, hf_quant_config.json.
std::vector<QuantizationScheme> ReadModelOptSchemes(const Settings& settings);

}  // namespace rondo
