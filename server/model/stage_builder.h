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
  // Allocates columns, until the next StartBlock.
  Columns Take(int count);
  // Columns that carry a value from one block to later ones. Every call gives the same ones. A
  // block must call this before Take.
  Columns TakePersistent(int count);

  void Add(Stage stage);
  void AddProjection(Columns in, const Linear& linear, Columns out);
  // Normalises each `group` of columns. A shorter weight repeats. A layer norm has one group.
  void AddNormInPlace(const Norm& norm, Columns columns, int group);
  // Gives the operator the network's dtype and drafts.
  void AddRecurrence(Recur recur);
  // `in` and `out` list the first columns of ranges of `width` columns. See Mix for the weights.
  void AddMix(int width, const std::vector<int>& in, const std::vector<int>& out,
              std::vector<float> weights);
  // Adds attention and its output projection. `columns` hold the query, key, value and gate.
  void AddAttention(const std::string& prefix, const SelfAttention& block,
                    std::span<const Columns> columns);

  // The rest allocate the columns of their results, and return them.

  // One product for all the features' projections, and then one for each expansion.
  std::vector<Columns> AddFeatures(Columns in, std::span<const Feature* const> features);
  // Convolves the columns from `first` on, one for each row of `filters`.
  Columns AddConvolution(std::string name, Linear filters, int first, Activation activation);
  // What the columns held for the token before, or zeros.
  Columns AddDelay(std::string name, Columns in);
  // RWKV's token shift. For each vector of shares: input + share * (the token before's - input).
  std::vector<Columns> AddTokenShifts(std::string name, std::span<const std::vector<float>> shares);

 private:
  Network& network_;
  int next_column_ = 0;
  const Columns input_;
  const Columns output_;
  std::optional<Columns> persistent_;
};

// Normalises each `group` of columns in place. A shorter weight repeats.
Modulate RmsNormStage(const Norm& norm, Columns columns, int group);

// A convolution that gives each token what `in` held for the token before.
Convolve DelayStage(std::string name, Columns in, Columns out);

// Repeats `values` end to end, to make `size` floats.
std::vector<float> Repeated(const std::vector<float>& values, int size);

}  // namespace rondo
