#include "server/model/recurrent_blocks.h"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace rondo {
namespace {

static_assert(TimeMix::kNumInputs <= Mix::kMaxTerms && kMaxMimoRank <= Mix::kMaxTerms);

struct MixerColumns {
  Columns query;
  Columns key;
  Columns value;
  Columns gate;
  Columns beta;
  Columns output_gate;
  Columns rate;
  Columns angles;
};

MixerColumns AddMixerFeatures(StageBuilder& builder, const std::string& prefix,
                              const Mixer& mixer) {
  // A convolution's state has its channels in the order of the checkpoint's own filters.
  constexpr size_t kConvolved = 3;
  const bool ssd = IsStateSpace(mixer.op.spec.family);
  const std::string_view letters = ssd ? "xBC" : "qkv";
  const std::array features = {ssd ? &mixer.value : &mixer.query,
                               &mixer.key,
                               ssd ? &mixer.query : &mixer.value,
                               &mixer.gate,
                               &mixer.beta,
                               &mixer.output_gate,
                               &mixer.rate,
                               &mixer.angles};
  std::vector<Columns> columns = builder.AddFeatures(builder.input(), features);
  const auto columns_of = [&](const Feature& feature) {
    return columns[std::ranges::find(features, &feature) - features.begin()];
  };

  if (mixer.key.filters.rows() > 0) {
    const auto convolve = [&](std::string name, size_t first, size_t count) {
      Linear filters;
      for (size_t i = first; i < first + count; ++i) filters.Append(features[i]->filters);
      const int from = columns[first].first;
      const int to =
          builder.AddConvolution(std::move(name), std::move(filters), from, Activation::kSilu)
              .first;
      for (size_t i = first; i < first + count; ++i) columns[i].first += to - from;
    };
    // One convolution serves all three, unless padding between them would become part of its state.
    if (columns[0].count % kColumnAlignment == 0 && columns[1].count % kColumnAlignment == 0) {
      convolve(prefix + "conv", 0, kConvolved);
    } else {
      for (size_t i = 0; i < kConvolved; ++i) convolve(prefix + "conv_" + letters[i], i, 1);
    }
  }
  return {columns_of(mixer.query), columns_of(mixer.key),   columns_of(mixer.value),
          columns_of(mixer.gate),  columns_of(mixer.beta),  columns_of(mixer.output_gate),
          columns_of(mixer.rate),  columns_of(mixer.angles)};
}

MixerColumns AddSelectedFeatures(StageBuilder& builder, const std::string& prefix,
                                 const Mixer& mixer) {
  const std::vector<Columns> outer =
      builder.AddFeatures(builder.input(), std::array{&mixer.value, &mixer.output_gate});
  const Columns value = builder.AddConvolution(prefix + "conv", mixer.value.filters, outer[0].first,
                                               Activation::kSilu);
  const std::vector<Columns> inner =
      builder.AddFeatures(value, std::array{&mixer.gate, &mixer.key, &mixer.query});
  return {.query = inner[2],
          .key = inner[1],
          .value = value,
          .gate = inner[0],
          .output_gate = outer[1]};
}

// Where a recurrence writes the output that is to end up, normalised, in `normalized`.
struct RecurrenceOutput {
  RecurrenceOutput(StageBuilder& builder, int count)
      : normalized(builder.Take(count)),
        is_fp32(builder.dtype() == DType::kFp16),
        raw(is_fp32 ? Columns{builder.Take(2 * count).first, count} : normalized) {}

  Columns normalized;
  bool is_fp32;  // See Recur::fp32_out.
  Columns raw;
};

// The first columns of a range's equal parts.
std::vector<int> PartsOf(Columns columns, int parts) {
  std::vector<int> firsts(parts);
  for (int i = 0; i < parts; ++i) firsts[i] = columns.first + i * (columns.count / parts);
  return firsts;
}

Columns AddDiagonal(StageBuilder& builder, std::string name, Columns gate, Columns value) {
  const Columns out = builder.Take(gate.count);
  builder.AddRecurrence({.name = std::move(name),
                         .op = {.spec = {.family = Family::kDiagonal, .width = gate.count}},
                         .value = value.first,
                         .gate = gate.first,
                         .out = out});
  return out;
}

}  // namespace

void AddBlock(StageBuilder& builder, const std::string& prefix, const Mixer& mixer) {
  const MixerColumns columns = mixer.selects_by_value ? AddSelectedFeatures(builder, prefix, mixer)
                                                      : AddMixerFeatures(builder, prefix, mixer);
  if (std::optional<LogSigmoid> activation = mixer.gate_activation) {
    activation->columns = columns.gate;
    builder.Add(*activation);
  }

  const OperatorSpec& spec = mixer.op.spec;
  const int channels = static_cast<int>(mixer.output.weight.columns);
  const RecurrenceOutput output(builder, spec.readouts() * channels);
  builder.AddRecurrence({.name = prefix + "state",
                         .op = mixer.op,
                         .query = columns.query.first,
                         .key = columns.key.first,
                         .value = columns.value.first,
                         .gate = columns.gate.first,
                         .beta = columns.beta.first,
                         .rate = columns.rate.first,
                         .angle = columns.angles.first,
                         .out = output.raw,
                         .fp32_out = output.is_fp32});

  Columns mixed = output.normalized;
  Modulate modulate = mixer.modulate;
  modulate.in = output.raw;
  modulate.fp32_in = output.is_fp32;
  modulate.out = mixed;
  modulate.weight = Repeated(modulate.weight, mixed.count);
  if (columns.output_gate.count > 0) modulate.gate = columns.output_gate;
  if (spec.mimo_rank > 0) {
    const Columns gates = modulate.gate.emplace(builder.Take(mixed.count));
    builder.AddMix(channels, {columns.output_gate.first}, PartsOf(gates, spec.mimo_rank),
                   mixer.gate_scales);
  }
  builder.Add(std::move(modulate));
  if (spec.mimo_rank > 0) {
    builder.AddMix(channels, PartsOf(mixed, spec.mimo_rank), {mixed.first}, mixer.output_weights);
    mixed.count = channels;
  }
  builder.AddProjection(mixed, mixer.output, builder.output());
}

void AddBlock(StageBuilder& builder, const std::string& prefix, const TimeMix& block) {
  const OperatorSpec& spec = block.op.spec;
  const int channels = spec.value_heads * spec.value_dim;
  const Columns first_value = builder.TakePersistent(channels);
  const std::vector<Columns> shifted = builder.AddTokenShifts(prefix + "shift", block.shifts);

  std::array<int, TimeMix::kNumInputs> at{};
  for (int i = 0; i < TimeMix::kNumInputs; ++i) {
    std::vector features = {&block.features[i]};
    if (i == TimeMix::kValue) features.push_back(&block.value_gate);
    const std::vector<Columns> columns = builder.AddFeatures(shifted[i], features);
    at[i] = columns[0].first;
    if (i != TimeMix::kValue) continue;
    if (columns[1].count > 0) {
      builder.Add(Transform{Interpolate{columns[0], first_value.first, columns[1].first}});
    } else {
      builder.AddMix(channels, {at[i]}, {first_value.first}, std::vector<float>(channels, 1));
    }
  }

  const RecurrenceOutput output(builder, channels);
  builder.AddRecurrence({.name = prefix + "state",
                         .op = block.op,
                         .query = at[TimeMix::kQuery],
                         .key = at[TimeMix::kKey],
                         .value = at[TimeMix::kValue],
                         .gate = at[TimeMix::kDecay],
                         .beta = at[TimeMix::kRate],
                         .out = output.raw,
                         .fp32_out = output.is_fp32});
  Transform finish = {Rwkv7Output{.heads = spec.value_heads,
                                  .key_dim = spec.key_dim,
                                  .value_dim = spec.value_dim,
                                  .epsilon = block.head_norm.epsilon,
                                  .in = output.raw.first,
                                  .fp32_in = output.is_fp32,
                                  .query = at[TimeMix::kQuery],
                                  .key = at[TimeMix::kKey],
                                  .value = at[TimeMix::kValue],
                                  .rate = at[TimeMix::kRate],
                                  .gate = at[TimeMix::kOutputGate],
                                  .out = output.normalized.first}};
  for (const std::vector<float>* values :
       {&block.head_norm.weight, &block.head_norm.bias, &block.op.parameters.k_a, &block.bonus}) {
    finish.parameters.insert(finish.parameters.end(), values->begin(), values->end());
  }
  builder.Add(std::move(finish));
  builder.AddProjection(output.normalized, block.output, builder.output());
}

void AddBlock(StageBuilder& builder, const std::string& prefix, const DualMemory& block) {
  const int width = builder.input().count;
  const auto add_to_residual = [&](Columns in, const Linear& linear) {
    builder.AddProjection(in, linear, builder.output());
    builder.Add(Normalize{.addend = builder.output(), .out = builder.output()});
  };
  const SelfAttention& attention = block.attention;
  const std::vector<Columns> of_input = builder.AddFeatures(
      builder.input(), std::array{&block.fast_gate, &block.fast_value, &attention.query,
                                  &attention.key, &attention.value, &attention.gate});
  const Columns fast = AddDiagonal(builder, prefix + "fast_state", of_input[0], of_input[1]);

  // Delaying the prediction, and not its input, lets one product make all three.
  const std::vector<Columns> columns =
      builder.AddFeatures(fast, std::array{&block.slow_gate, &block.slow_value, &block.prediction});
  const Columns predicted = builder.AddDelay(prefix + "last_prediction", columns[2]);
  builder.Add(
      Transform{MemoryInputs{columns[0], columns[1].first, predicted}, block.sensitivities});
  const Columns slow = AddDiagonal(builder, prefix + "slow_state", columns[0], columns[1]);
  add_to_residual(slow, block.read);

  builder.AddNormInPlace(block.norm, fast, width);
  add_to_residual(builder.AddFeatures(fast, std::array{&block.up})[0], block.output);
  builder.AddAttention(prefix, attention, std::span(of_input).subspan(2));
}

}  // namespace rondo
