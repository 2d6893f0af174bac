#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/network.h"
#include "server/model/mixer.h"

namespace rondo {

// Turns blocks into as few stages as it can. A row starts with a block's input and its output, and
// every block uses the columns after those afresh.
class NetworkBuilder {
 public:
  // Takes the dtype and the options from `network`, which has no stages yet.
  NetworkBuilder(Network network, int hidden_size);

  // Adds the last block's output to the residual, and makes the next block's input of that.
  void AddNorm(std::vector<float> weight, float epsilon);
  // The names of its states start with `prefix`.
  void AddMixer(const std::string& prefix, const Mixer& mixer);
  void AddMlp(const Mlp& mlp);

  // Of one mixer.
  Network FinishLayer() &&;
  // Of blocks that each follow a norm, and a last norm.
  Network FinishLanguageModel(Vocabulary vocabulary) &&;

 private:
  void StartBlock();
  Columns Take(int count);
  std::vector<Columns> AddStackedProjection(std::span<const Feature* const> features);
  void AddProjection(Columns in, const Linear& linear, Columns out);
  void AddConvolution(std::string name, std::span<const Feature* const> features,
                      std::span<Columns> columns);

  Network network_;
  int next_column_ = 0;
  const Columns input_;
  const Columns output_;
};

}  // namespace rondo
