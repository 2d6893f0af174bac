// Adds stages to a network, and lays out the row that they share.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/network.h"
#include "server/model/blocks.h"

namespace rondo {

// A row starts with a block's input and its output, and every block uses the columns after those
// afresh. So rows do not widen with the depth of the model.
class StageBuilder {
 public:
  StageBuilder(Network& network, int hidden_size)
      : network_(network), input_(Take(hidden_size)), output_(Take(hidden_size)) {}

  DType dtype() const { return network_.dtype; }
  Columns input() const { return input_; }
  Columns output() const { return output_; }

  // Frees the columns that the block before has taken.
  void StartBlock();
  Columns Take(int count);
  // Columns that no block frees: the same ones at every call. A block asks before it takes any.
  Columns Lasting(int count);

  void Add(Stage stage);
  void AddProjection(Columns in, const Linear& linear, Columns out);
  // Of each `group` of columns. A shorter weight repeats. A layer norm has one group.
  void AddNormInPlace(const Norm& norm, Columns columns, int group);
  // Gives the operator the network's dtype and drafts.
  void AddRecurrence(Recur recur);
  // Of the first columns of ranges as wide as `width`. See Mix for the weights.
  void AddMix(int width, const std::vector<int>& in, const std::vector<int>& out,
              std::vector<float> weights);
  // From the `columns` of the block's query, key, value and gate, to the output.
  void AddAttention(const std::string& prefix, const SelfAttention& block,
                    std::span<const Columns> columns);

  // These take the columns of their results, and return them.

  // One product for all the features' projections, and then one for each expansion.
  std::vector<Columns> AddFeatures(Columns in, std::span<const Feature* const> features);
  // Of the columns from `first` on.
  Columns AddConvolution(std::string name, Linear filters, int first, Activation activation);
  // What the columns held for the token before, or zeros.
  Columns AddDelay(std::string name, Columns in);
  // For each vector of shares, the input moved by that share toward the token before.
  std::vector<Columns> AddTokenShifts(std::string name, std::span<const std::vector<float>> shares);

 private:
  Network& network_;
  int next_column_ = 0;
  const Columns input_;
  const Columns output_;
  std::optional<Columns> lasting_;
};

// Normalises each `group` of columns in place. A shorter weight repeats.
Modulate RmsNormStage(const Norm& norm, Columns columns, int group);

// A convolution that gives each token what `in` held for the token before.
Convolve DelayStage(std::string name, Columns in, Columns out);

// So many floats, from copies of `values` end to end.
std::vector<float> Repeated(const std::vector<float>& values, int size);

}  // namespace rondo
