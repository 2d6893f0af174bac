#include "server/model/network_builder.h"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/round_up.h"

namespace rondo {
namespace {

// What a stage writes starts on a cache line of the GPU.
constexpr int kRegionAlignment = 64;

// From [channels, taps] to [taps, channels].
std::vector<float> Transpose(const Matrix& filters) {
  const int64_t channels = filters.rows();
  const int64_t taps = filters.columns;
  std::vector<float> by_channel(channels * taps);
  ReadRows(filters, 0, channels, DType::kFp32, std::as_writable_bytes(std::span(by_channel)));
  std::vector<float> by_tap(by_channel.size());
  for (int64_t i = 0; i < channels * taps; ++i) {
    by_tap[i % taps * channels + i / taps] = by_channel[i];
  }
  return by_tap;
}

// A row starts with a block's input and its output, and every block uses the columns after those
// afresh. So rows do not widen with the depth of the model.
class NetworkBuilder {
 public:
  NetworkBuilder(Network& network, int hidden_size)
      : network_(network), input_(Take(hidden_size)), output_(Take(hidden_size)) {}

  Columns input() const { return input_; }
  Columns output() const { return output_; }

  void AddStep(const ResidualStep& step);
  // Adds the last branch's output to the residual, and writes the norm of that to `out`.
  void AddNormalize(const Norm& norm, Columns out);

  // From the input to the output. The names of the block's states start with `prefix`.
  void AddBlock(const std::string& prefix, const Mixer& mixer);
  void AddBlock(const std::string& prefix, const SelfAttention& block);
  void AddBlock(const std::string& prefix, const GatedConvolution& block);
  void AddBlock(const std::string& prefix, const Mlp& mlp);

 private:
  void StartBlock();
  Columns Take(int count);
  void AddProjection(Columns in, const Linear& linear, Columns out);
  std::vector<Columns> AddStackedProjection(std::span<const Feature* const> features);
  void AddNormInPlace(const Norm& norm, Columns columns, int group);
  Columns AddConvolution(std::string name, Linear filters, int first, Activation activation);

  Network& network_;
  int next_column_ = 0;
  const Columns input_;
  const Columns output_;
  std::optional<float> output_scale_;  // While the output has yet to join the residual.
};

void NetworkBuilder::StartBlock() {
  next_column_ = RoundUp(output_.first + output_.count, kRegionAlignment);
}

Columns NetworkBuilder::Take(int count) {
  const Columns columns = {next_column_, count};
  next_column_ += RoundUp(count, kRegionAlignment);
  network_.width = std::max(network_.width, next_column_);
  return columns;
}

void NetworkBuilder::AddStep(const ResidualStep& step) {
  const std::string prefix = absl::StrCat("layers.", step.layer, ".");
  AddNormalize(step.norm, input_);
  for (const Branch& branch : step.branches) {
    if (output_scale_) {
      // The branch before must join the residual, while the input that the two share stays.
      StartBlock();
      AddNormalize({}, Take(input_.count));
    }
    std::visit([&](const auto& block) { AddBlock(prefix, block); }, branch.block);
    AddNormInPlace(branch.output_norm, output_, output_.count);
    output_scale_ = branch.scale;
  }
}

void NetworkBuilder::AddNormalize(const Norm& norm, Columns out) {
  Normalize stage = {.out = out, .weight = norm.weight, .epsilon = norm.epsilon};
  if (const std::optional<float> scale = std::exchange(output_scale_, std::nullopt)) {
    stage.addend = output_;
    stage.addend_scale = *scale;
  }
  network_.stages.emplace_back(std::move(stage));
}

void NetworkBuilder::AddNormInPlace(const Norm& norm, Columns columns, int group) {
  if (norm.weight.empty()) return;
  network_.stages.emplace_back(Modulate{.in = columns,
                                        .out = columns,
                                        .norm = GateNorm::kBeforeGate,
                                        .group = group,
                                        .weight = norm.weight,
                                        .epsilon = norm.epsilon});
}

void NetworkBuilder::AddProjection(Columns in, const Linear& linear, Columns out) {
  network_.stages.emplace_back(Project{in, out, linear.weight, linear.bias});
}

// Starts a block, with one product for all the features' projections, and then one for each
// expansion. Returns where each feature lies.
std::vector<Columns> NetworkBuilder::AddStackedProjection(
    std::span<const Feature* const> features) {
  StartBlock();
  std::vector<Columns> columns;
  Linear stack;
  std::vector<float> scales;
  for (const Feature* feature : features) {
    columns.push_back({next_column_ + stack.rows(), feature->projection.rows()});
    stack.Append(feature->projection);
    const int padding = RoundUp(stack.rows(), kColumnAlignment) - stack.rows();
    stack.Append({.weight = {.columns = input_.count, .blocks = {{.rows = padding}}}});
    scales.resize(stack.rows(), feature->scale);
  }
  const Columns stacked = Take(stack.rows());
  AddProjection(input_, stack, stacked);
  if (std::ranges::count(scales, 1.0F) != stacked.count) {
    network_.stages.emplace_back(Scale{stacked, std::move(scales)});
  }

  for (size_t i = 0; i < features.size(); ++i) {
    const Linear& expansion = features[i]->expansion;
    if (expansion.rows() == 0) continue;
    const Columns in = std::exchange(columns[i], Take(expansion.rows()));
    AddProjection(in, expansion, columns[i]);
  }
  return columns;
}

// Of the columns from `first` on. Returns those of the result.
Columns NetworkBuilder::AddConvolution(std::string name, Linear filters, int first,
                                       Activation activation) {
  filters.bias.resize(filters.rows());
  const Columns in = {first, filters.rows()};
  const Columns out = Take(in.count);
  network_.stages.emplace_back(Convolve{.name = std::move(name),
                                        .in = in,
                                        .out = out,
                                        .taps = static_cast<int>(filters.weight.columns),
                                        .weight = Transpose(filters.weight),
                                        .bias = std::move(filters.bias),
                                        .activation = activation});
  return out;
}

void NetworkBuilder::AddBlock(const std::string& prefix, const Mixer& mixer) {
  // A convolution's state has its channels in the order of the checkpoint's own filters.
  constexpr size_t kConvolved = 3;
  const bool ssd = mixer.op.spec.family == Family::kSsd;
  const std::string_view letters = ssd ? "xBC" : "qkv";
  const std::array features = {ssd ? &mixer.value : &mixer.query,
                               &mixer.key,
                               ssd ? &mixer.query : &mixer.value,
                               &mixer.gate,
                               &mixer.beta,
                               &mixer.output_gate};
  std::vector<Columns> columns = AddStackedProjection(features);
  const auto columns_of = [&](const Feature& feature) {
    return columns[std::ranges::find(features, &feature) - features.begin()];
  };

  if (mixer.key.filters.rows() > 0) {
    const auto convolve = [&](std::string name, size_t first, size_t count) {
      Linear filters;
      for (size_t i = first; i < first + count; ++i) filters.Append(features[i]->filters);
      const int from = columns[first].first;
      const int to =
          AddConvolution(std::move(name), std::move(filters), from, Activation::kSilu).first;
      for (size_t i = first; i < first + count; ++i) columns[i].first += to - from;
    };
    // Padding between them must stay out of the state.
    if (columns[0].count % kColumnAlignment == 0 && columns[1].count % kColumnAlignment == 0) {
      convolve(prefix + "conv", 0, kConvolved);
    } else {
      for (size_t i = 0; i < kConvolved; ++i) convolve(prefix + "conv_" + letters[i], i, 1);
    }
  }

  if (std::optional<LogSigmoid> activation = mixer.gate_activation) {
    activation->columns = columns_of(mixer.gate);
    network_.stages.emplace_back(*activation);
  }

  const Columns mixed = Take(static_cast<int>(mixer.output.weight.columns));
  Recur recur = {.name = prefix + "state",
                 .op = mixer.op,
                 .query = columns_of(mixer.query).first,
                 .key = columns_of(mixer.key).first,
                 .value = columns_of(mixer.value).first,
                 .gate = columns_of(mixer.gate).first,
                 .beta = HasDeltaRule(mixer.op.spec.family) ? columns_of(mixer.beta).first : 0,
                 .out = mixed};
  recur.op.spec.dtype = network_.dtype;
  recur.op.spec.drafts = network_.drafts;
  network_.stages.emplace_back(std::move(recur));

  Modulate modulate = mixer.modulate;
  modulate.in = modulate.out = mixed;
  if (mixer.output_gate.projection.rows() > 0) modulate.gate = columns_of(mixer.output_gate);
  network_.stages.emplace_back(std::move(modulate));
  AddProjection(mixed, mixer.output, output_);
}

void NetworkBuilder::AddBlock(const std::string& prefix, const SelfAttention& block) {
  const std::vector<Columns> columns =
      AddStackedProjection(std::array{&block.query, &block.key, &block.value, &block.gate});
  const Columns query = columns[0];
  const Columns key = columns[1];
  if (query.count == key.count && block.query_norm.epsilon == block.key_norm.epsilon) {
    // The two lie end to end, so they can be the groups of one stage.
    Norm both = block.query_norm;
    both.weight.insert(both.weight.end(), block.key_norm.weight.begin(),
                       block.key_norm.weight.end());
    AddNormInPlace(both, {query.first, 2 * query.count}, query.count);
  } else {
    AddNormInPlace(block.query_norm, query, query.count);
    AddNormInPlace(block.key_norm, key, key.count);
  }

  const Columns out = Take(query.count);
  Attend attend = {.name = prefix + "attention",
                   .attention = block.attention,
                   .query = query.first,
                   .key = key.first,
                   .value = columns[2].first,
                   .out = out};
  if (columns[3].count > 0) attend.gate = columns[3].first;
  network_.stages.emplace_back(std::move(attend));
  AddProjection(out, block.output, output_);
}

void NetworkBuilder::AddBlock(const std::string& prefix, const GatedConvolution& block) {
  const auto multiply = [&](Columns values, Columns gate) {
    network_.stages.emplace_back(
        Modulate{.in = values, .gate = gate, .out = values, .activation = Activation::kIdentity});
  };
  const std::vector<Columns> columns =
      AddStackedProjection(std::array{&block.input_gate, &block.output_gate, &block.value});
  multiply(columns[2], columns[0]);
  const Columns convolved =
      AddConvolution(prefix + "conv", block.filters, columns[2].first, Activation::kIdentity);
  multiply(convolved, columns[1]);
  AddProjection(convolved, block.output, output_);
}

void NetworkBuilder::AddBlock(const std::string& /*prefix*/, const Mlp& mlp) {
  const std::vector<Columns> columns = AddStackedProjection(std::array{&mlp.gate, &mlp.up});
  const bool gated = columns[0].count > 0;
  const Columns up = columns[1];
  network_.stages.emplace_back(
      Modulate{.in = up,
               .gate = gated ? columns[0] : up,
               .out = up,
               .activation = gated ? Activation::kSilu : Activation::kRelu});
  AddProjection(up, mlp.output, output_);
}

}  // namespace

void BuildLayer(const Mixer& mixer, Network& network) {
  NetworkBuilder builder(network, mixer.output.rows());
  builder.AddBlock("", mixer);
  network.input = builder.input();
  network.output = builder.output();
}

void BuildLanguageModel(const ResidualStack& stack, Network& network) {
  NetworkBuilder builder(network, static_cast<int>(stack.vocabulary.embedding.columns));
  for (const ResidualStep& step : stack.steps) builder.AddStep(step);
  builder.AddNormalize(stack.final_norm, builder.input());
  network.input = network.output = builder.input();
  network.vocabulary = stack.vocabulary;
}

}  // namespace rondo
