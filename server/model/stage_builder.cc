#include "server/model/stage_builder.h"

#include <algorithm>
#include <iterator>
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

void StageBuilder::StartBlock() {
  const Columns last = persistent_.value_or(output_);
  next_column_ = RoundUp(last.first + last.count, kRegionAlignment);
}

Columns StageBuilder::Take(int count) {
  const Columns columns = {next_column_, count};
  next_column_ += RoundUp(count, kRegionAlignment);
  network_.width = std::max(network_.width, next_column_);
  return columns;
}

Columns StageBuilder::TakePersistent(int count) {
  if (!persistent_) persistent_ = Take(count);
  return *persistent_;
}

void StageBuilder::Add(Stage stage) { network_.stages.push_back(std::move(stage)); }

void StageBuilder::AddProjection(Columns in, const Linear& linear, Columns out) {
  Add(Project{in, out, linear.weight, linear.bias});
}

void StageBuilder::AddNormInPlace(const Norm& norm, Columns columns, int group) {
  if (norm.weight.empty()) return;
  if (!norm.bias.empty()) {
    Transform stage = {LayerNorm{columns, norm.epsilon}, norm.weight};
    std::ranges::copy(norm.bias, std::back_inserter(stage.parameters));
    return Add(std::move(stage));
  }
  Add(RmsNormStage(norm, columns, group));
}

void StageBuilder::AddRecurrence(Recur recur) {
  recur.op.spec.dtype = network_.dtype;
  recur.op.spec.drafts = network_.drafts;
  Add(std::move(recur));
}

void StageBuilder::AddMix(int width, const std::vector<int>& in, const std::vector<int>& out,
                          std::vector<float> weights) {
  Mix mix = {.width = width,
             .inputs = static_cast<int>(in.size()),
             .outputs = static_cast<int>(out.size())};
  std::ranges::copy(in, mix.in.begin());
  std::ranges::copy(out, mix.out.begin());
  Add(Transform{mix, std::move(weights)});
}

void StageBuilder::AddAttention(const std::string& prefix, const SelfAttention& block,
                                std::span<const Columns> columns) {
  const Columns query = columns[0];
  const Columns key = columns[1];
  if (query.count == key.count && block.query_norm.epsilon == block.key_norm.epsilon) {
    // The query and the key are adjacent, so one stage can normalise them as two groups.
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
  Add(std::move(attend));
  AddProjection(out, block.output, output_);
}

std::vector<Columns> StageBuilder::AddFeatures(Columns in,
                                               std::span<const Feature* const> features) {
  std::vector<Columns> columns;
  Linear stack;
  std::vector<float> scales;
  for (const Feature* feature : features) {
    columns.push_back({next_column_ + stack.rows(), feature->projection.rows()});
    stack.Append(feature->projection);
    const int padding = RoundUp(stack.rows(), kColumnAlignment) - stack.rows();
    stack.Append({.weight = {.columns = in.count, .blocks = {{.rows = padding}}}});
    scales.resize(stack.rows(), feature->scale);
  }
  const Columns stacked = Take(stack.rows());
  AddProjection(in, stack, stacked);
  if (std::ranges::count(scales, 1.0F) != stacked.count) {
    Add(Scale{stacked, std::move(scales)});
  }

  for (size_t i = 0; i < features.size(); ++i) {
    const Norm& norm = features[i]->norm;
    AddNormInPlace(norm, columns[i], static_cast<int>(norm.weight.size()));
    if (const auto& function = features[i]->activation) {
      Add(Transform{Pointwise{columns[i], *function}});
    }
    const Linear& expansion = features[i]->expansion;
    if (expansion.rows() == 0) continue;
    const Columns low_rank = std::exchange(columns[i], Take(expansion.rows()));
    AddProjection(low_rank, expansion, columns[i]);
  }
  return columns;
}

Columns StageBuilder::AddConvolution(std::string name, Linear filters, int first,
                                     Activation activation) {
  filters.bias.resize(filters.rows());
  const Columns in = {first, filters.rows()};
  const Columns out = Take(in.count);
  Add(Convolve{.name = std::move(name),
               .in = in,
               .out = out,
               .taps = static_cast<int>(filters.weight.columns),
               .weight = Transpose(filters.weight),
               .bias = std::move(filters.bias),
               .activation = activation});
  return out;
}

Columns StageBuilder::AddDelay(std::string name, Columns in) {
  const Columns out = Take(in.count);
  Add(DelayStage(std::move(name), in, out));
  return out;
}

std::vector<Columns> StageBuilder::AddTokenShifts(std::string name,
                                                  std::span<const std::vector<float>> shares) {
  const Columns before = AddDelay(std::move(name), input_);
  std::vector<Columns> shifted;
  std::vector<int> out;
  std::vector<float> weights;
  for (const std::vector<float>& of_before : shares) {
    out.push_back(shifted.emplace_back(Take(input_.count)).first);
    weights.insert(weights.end(), of_before.begin(), of_before.end());
    for (const float share : of_before) weights.push_back(1 - share);
  }
  AddMix(input_.count, {before.first, input_.first}, out, std::move(weights));
  return shifted;
}

Modulate RmsNormStage(const Norm& norm, Columns columns, int group) {
  return {.in = columns,
          .out = columns,
          .norm = GateNorm::kBeforeGate,
          .group = group,
          .weight = Repeated(norm.weight, columns.count),
          .epsilon = norm.epsilon};
}

Convolve DelayStage(std::string name, Columns in, Columns out) {
  std::vector<float> taps(in.count, 1);
  taps.resize(2 * taps.size());
  return {.name = std::move(name),
          .in = in,
          .out = out,
          .taps = 2,
          .weight = std::move(taps),
          .bias = std::vector<float>(in.count),
          .activation = Activation::kIdentity};
}

std::vector<float> Repeated(const std::vector<float>& values, int size) {
  std::vector<float> repeated(values.empty() ? 0 : size);
  for (size_t i = 0; i < repeated.size(); ++i) repeated[i] = values[i % values.size()];
  return repeated;
}

}  // namespace rondo
