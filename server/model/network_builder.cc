#include "server/model/network_builder.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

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

}  // namespace

NetworkBuilder::NetworkBuilder(Network network, int hidden_size)
    : network_(std::move(network)), input_(Take(hidden_size)), output_(Take(hidden_size)) {}

void NetworkBuilder::StartBlock() {
  next_column_ = RoundUp(output_.first + output_.count, kRegionAlignment);
}

Columns NetworkBuilder::Take(int count) {
  const Columns columns = {next_column_, count};
  next_column_ += RoundUp(count, kRegionAlignment);
  network_.width = std::max(network_.width, next_column_);
  return columns;
}

void NetworkBuilder::AddNorm(std::vector<float> weight, float epsilon) {
  Normalize stage = {.out = input_, .weight = std::move(weight), .epsilon = epsilon};
  if (!network_.stages.empty()) stage.addend = output_;
  network_.stages.emplace_back(std::move(stage));
}

void NetworkBuilder::AddProjection(Columns in, const Linear& linear, Columns out) {
  network_.stages.emplace_back(Project{in, out, linear.weight, linear.bias});
}

// One product for all the features' projections, and then one for each expansion.
std::vector<Columns> NetworkBuilder::AddStackedProjection(
    std::span<const Feature* const> features) {
  std::vector<Columns> columns;
  Linear stack;
  for (const Feature* feature : features) {
    columns.push_back({next_column_ + stack.rows(), feature->projection.rows()});
    stack.Append(feature->projection);
    const int padding = RoundUp(stack.rows(), kColumnAlignment) - stack.rows();
    stack.Append({.weight = {.columns = input_.count, .blocks = {{.rows = padding}}}});
  }
  AddProjection(input_, stack, Take(stack.rows()));

  for (size_t i = 0; i < features.size(); ++i) {
    const Linear& expansion = features[i]->expansion;
    if (expansion.rows() == 0) continue;
    const Columns in = std::exchange(columns[i], Take(expansion.rows()));
    AddProjection(in, expansion, columns[i]);
  }
  return columns;
}

// Convolves features that lie end to end, and moves their `columns` to the results.
void NetworkBuilder::AddConvolution(std::string name, std::span<const Feature* const> features,
                                    std::span<Columns> columns) {
  Linear filters;
  for (const Feature* feature : features) filters.Append(feature->filters);
  filters.bias.resize(filters.rows());
  const Columns in = {columns.front().first, filters.rows()};
  const Columns out = Take(in.count);
  network_.stages.emplace_back(Convolve{.name = std::move(name),
                                        .in = in,
                                        .out = out,
                                        .taps = static_cast<int>(filters.weight.columns),
                                        .weight = Transpose(filters.weight),
                                        .bias = std::move(filters.bias)});
  for (Columns& moved : columns) moved.first += out.first - in.first;
}

void NetworkBuilder::AddMixer(const std::string& prefix, const Mixer& mixer) {
  StartBlock();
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
      AddConvolution(std::move(name), std::span(features).subspan(first, count),
                     std::span(columns).subspan(first, count));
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

void NetworkBuilder::AddMlp(const Mlp& mlp) {
  StartBlock();
  const Feature gate = {.projection = mlp.gate};
  const Feature up = {.projection = mlp.up};
  const std::vector<Columns> columns = AddStackedProjection(std::array{&gate, &up});
  network_.stages.emplace_back(Modulate{.in = columns[1], .gate = columns[0], .out = columns[1]});
  AddProjection(columns[1], mlp.down, output_);
}

Network NetworkBuilder::FinishLayer() && {
  network_.input = input_;
  network_.output = output_;
  return std::move(network_);
}

Network NetworkBuilder::FinishLanguageModel(Vocabulary vocabulary) && {
  network_.input = network_.output = input_;
  network_.vocabulary = std::move(vocabulary);
  return std::move(network_);
}

}  // namespace rondo
