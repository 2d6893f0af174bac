// Where a back end looks for values that are not finite, once a batch has run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/dtype.h"
#include "server/backend/backend.h"
#include "server/backend/program.h"

namespace rondo {

struct Probe {
  const std::byte* data;
  int64_t bytes;
  DType dtype;
  bool* not_finite;  // The run's TokenRun::not_finite.
};

class ResultProbes {
 public:
  static constexpr int kMaxPerRun = 2;

  // `pool` is the back end's, in the memory of its device.
  ResultProbes(Program program, float* pool);

  // Adds a probe for each check that the run asks for. `output` is the run's output, or a copy that
  // is quicker to read.
  void Add(const TokenRun& run, const std::byte* output, std::vector<Probe>& probes) const;

 private:
  Program program_;
  float* pool_;
  DType dtype_;
  OutputSize output_;  // Of Readout::kOutput.
  // The part of a slot that shows whether its state is finite, in floats.
  int64_t state_offset_ = 0;
  int64_t state_size_ = 0;
};

}  // namespace rondo
