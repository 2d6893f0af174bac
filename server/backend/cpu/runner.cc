#include "server/backend/cpu/runner.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/product.h"
#include "kernels/cpu/readout.h"
#include "kernels/cpu/recurrent.h"
#include "kernels/cpu/stages.h"
#include "kernels/cpu/vectors.h"
#include "kernels/operator_view.h"
#include "server/backend/state_layout.h"

namespace rondo {
namespace {

using Floats = std::vector<float>;

class OperatorRunner final : public Runner {
 public:
  OperatorRunner(const Operator& op, float* pool, Workers& workers)
      : parameters_(PackParameters(op)),
        op_(ViewOf(op.spec, parameters_.data())),
        pool_(pool),
        workers_(workers) {}

  void Run(const std::vector<Segment>& segments, const std::vector<TokenRun>& runs) override {
    const int parts = cpu::NumParts(op_.spec);
    workers_.ForEach(std::ssize(segments) * parts, [&](int64_t task, Floats& scratch) {
      const int64_t index = task / parts;
      cpu::AdvancePart({.op = op_,
                        .segment = segments[index],
                        .part = static_cast<int>(task % parts),
                        .pool = pool_,
                        .input = runs[index].input,
                        .output = runs[index].output},
                       scratch);
    });
  }

 private:
  const Floats parameters_;
  const OperatorView op_;
  float* const pool_;
  Workers& workers_;
};

// Takes the whole batch through one stage after another.
class NetworkRunner final : public Runner {
 public:
  NetworkRunner(std::shared_ptr<const Network> network, float* pool, Workers& workers,
                const std::function<void(int64_t)>& on_loaded)
      : network_(std::move(network)),
        dtype_(network_->dtype),
        hidden_size_(network_->output.count),
        pool_(pool),
        workers_(workers) {
    const StateLayout layout = StateLayout(network_);
    for (const StateLayout::Recurrence& part : layout.recurrences()) {
      offsets_[part.name] = part.offset;
    }
    for (const StateLayout::Window& part : layout.windows()) offsets_[part.name] = part.offset;
    for (const StateLayout::KvCache& part : layout.kv_caches()) offsets_[part.name] = part.offset;

    int64_t unreported = WeightBytes(*network_);
    for (const Stage& stage : network_->stages) {
      if (const auto* project = std::get_if<Project>(&stage)) {
        const Floats& weights = weights_[&project->weight] = Load(project->weight);
        unreported -= std::ssize(weights) * SizeOf(dtype_);
        on_loaded(std::ssize(weights) * SizeOf(dtype_));
      }
    }
    if (network_->vocabulary) {
      weights_[&network_->vocabulary->head] = Load(network_->vocabulary->head);
      last_hidden_ = {
          .offset = layout.windows().back().offset, .length = 1, .columns = hidden_size_};
      on_loaded(unreported);
    }
  }

  void Run(const std::vector<Segment>& segments, const std::vector<TokenRun>& runs) override {
    segments_ = segments;
    runs_ = runs;
    tokens_ = 0;
    for (Segment& segment : segments_) {
      segment.first_token = tokens_;
      tokens_ += segment.num_tokens;
    }
    // One more, so that a segment of no tokens has a row to point to.
    row_bytes_.resize((tokens_ + 1) * int64_t{network_->width} * SizeOf(dtype_));
    rows_ = {.data = row_bytes_.data(), .dtype = dtype_, .width = network_->width};
    if (network_->vocabulary) residuals_.resize(int64_t{tokens_} * hidden_size_);

    for (size_t i = 0; i < runs.size(); ++i) ReadInput(segments_[i], runs[i]);
    for (const Stage& stage : network_->stages) {
      std::visit([this](const auto& kind) { Apply(kind); }, stage);
    }
    for (size_t i = 0; i < runs.size(); ++i) WriteOutput(segments_[i], runs[i]);
  }

 private:
  // Rounded to the network's dtype first, as any other device would have it.
  Floats Load(const Matrix& matrix) const {
    Floats weights(matrix.rows() * matrix.columns);
    workers_.ForEach(matrix.rows(), [&](int64_t row, Floats&) {
      ReadRow(matrix, row, std::span(weights).subspan(row * matrix.columns, matrix.columns));
    });
    return weights;
  }

  void ReadRow(const Matrix& matrix, int64_t row, std::span<float> to) const {
    std::vector<std::byte> rounded(matrix.columns * SizeOf(dtype_));
    ReadRows(matrix, row, 1, dtype_, rounded);
    cpu::Widen(dtype_, rounded.data(), to);
  }

  std::span<float> ResidualOf(int64_t token) {
    return std::span(residuals_).subspan(token * hidden_size_, hidden_size_);
  }

  Floats Multiply(const Matrix& matrix, std::span<const float> in) const {
    const int64_t rows = matrix.rows();
    Floats out(std::ssize(in) / matrix.columns * rows);
    const cpu::Product product = {.weights = weights_.at(&matrix),
                                  .columns = matrix.columns,
                                  .in = in,
                                  .out = out,
                                  .same_bits = network_->same_bits};
    workers_.ForEach(cpu::NumParts(product),
                     [&](int64_t part, Floats&) { cpu::MultiplyPart(product, part); });
    return out;
  }

  Floats Logits(std::span<const float> hidden) const {
    Floats logits = Multiply(network_->vocabulary->head, hidden);
    for (float& logit : logits) logit *= network_->vocabulary->logit_scale;
    return logits;
  }

  void Embed(int32_t id, int64_t token) {
    ReadRow(network_->vocabulary->embedding, id, ResidualOf(token));
    for (float& x : ResidualOf(token)) x *= network_->vocabulary->embedding_scale;
  }

  static int32_t IdOf(const TokenRun& run, int64_t token) {
    int32_t id = 0;
    std::memcpy(&id, run.input + token * sizeof(id), sizeof(id));
    return id;
  }

  void ReadInput(const Segment& segment, const TokenRun& run) {
    if (run.sampling) {
      const Floats logits = Logits(cpu::ReadWindow(last_hidden_, segment, pool_));
      const int32_t id = cpu::Sample(logits, *run.sampling);
      const SampledToken sampled = {id, cpu::LogProbability(logits, id)};
      std::memcpy(run.output, &sampled, sizeof(sampled));
      Embed(id, segment.first_token);
      return;
    }
    const int64_t bytes = network_->input.count * SizeOf(dtype_);
    for (int i = 0; i < segment.num_tokens; ++i) {
      const int token = segment.first_token + i;
      if (network_->vocabulary) {
        Embed(IdOf(run, i), token);
      } else {
        std::memcpy(rows_.At(token, network_->input.first), run.input + i * bytes, bytes);
      }
    }
  }

  void WriteOutput(const Segment& segment, const TokenRun& run) {
    if (run.readout == Readout::kOutput) {
      const int64_t bytes = hidden_size_ * SizeOf(dtype_);
      for (int i = 0; i < segment.num_tokens; ++i) {
        std::memcpy(run.output + i * bytes,
                    rows_.At(segment.first_token + i, network_->output.first), bytes);
      }
    }
    if (!network_->vocabulary) return;

    // Row t of this predicts token t of the run.
    const Floats hidden = cpu::SlideWindow(last_hidden_, segment, pool_, rows_, network_->output);
    if (run.readout == Readout::kLastLogits && segment.num_tokens > 0) {
      const Floats logits = Logits(std::span(hidden).last(hidden_size_));
      std::memcpy(run.output, logits.data(), logits.size() * sizeof(float));
    }
    if (run.readout == Readout::kLogProbabilities) WriteLogProbabilities(hidden, run);
  }

  // A chunk at a time, since logits are large.
  void WriteLogProbabilities(std::span<const float> hidden, const TokenRun& run) const {
    const int64_t size = network_->vocabulary->head.rows();
    for (int64_t first = 0; first < run.num_tokens; first += kChunkTokens) {
      const int64_t count = std::min<int64_t>(kChunkTokens, run.num_tokens - first);
      const Floats logits = Logits(hidden.subspan(first * hidden_size_, count * hidden_size_));
      workers_.ForEach(count, [&](int64_t i, Floats&) {
        const float value =
            cpu::LogProbability(std::span(logits).subspan(i * size, size), IdOf(run, first + i));
        std::memcpy(run.output + (first + i) * sizeof(value), &value, sizeof(value));
      });
    }
  }

  void Apply(const Project& stage) {
    const Floats out = Multiply(stage.weight, rows_.Read(0, tokens_, stage.in));
    workers_.ForEach(tokens_, [&](int64_t token, Floats& row) {
      const auto products = std::span(out).subspan(token * stage.out.count, stage.out.count);
      row.assign(products.begin(), products.end());
      for (size_t i = 0; i < stage.bias.size(); ++i) row[i] += stage.bias[i];
      rows_.Write(token, stage.out, row);
    });
  }

  void Apply(const Normalize& stage) {
    workers_.ForEach(tokens_, [&](int64_t token, Floats&) {
      cpu::Apply(stage, rows_, token, ResidualOf(token));
    });
  }

  void Apply(const Convolve& stage) {
    const cpu::Window window = {offsets_.at(stage.name), stage.taps - 1, stage.in.count};
    for (const Segment& segment : segments_) {
      const Floats inputs = cpu::SlideWindow(window, segment, pool_, rows_, stage.in);
      workers_.ForEach(segment.num_tokens, [&](int64_t i, Floats&) {
        cpu::Apply(stage, rows_, segment.first_token + i,
                   std::span(inputs).subspan(i * stage.in.count, stage.weight.size()));
      });
    }
  }

  void Apply(const Recur& stage) {
    const Floats parameters = PackParameters(stage.op);
    OperatorView op = ViewOf(stage.op.spec, parameters.data());
    const int64_t size = SizeOf(dtype_);
    op.record = {.query = stage.query * size,
                 .key = stage.key * size,
                 .value = stage.value * size,
                 .gate = stage.gate * size,
                 .beta = stage.beta * size,
                 .input_bytes = rows_.width * size,
                 .output_bytes = rows_.width * size};
    float* const pool = pool_ + offsets_.at(stage.name);
    const int parts = cpu::NumParts(op.spec);
    workers_.ForEach(std::ssize(segments_) * parts, [&](int64_t task, Floats& scratch) {
      const Segment& segment = segments_[task / parts];
      cpu::AdvancePart({.op = op,
                        .segment = segment,
                        .part = static_cast<int>(task % parts),
                        .pool = pool,
                        .input = rows_.At(segment.first_token, 0),
                        .output = rows_.At(segment.first_token, stage.out.first)},
                       scratch);
    });
  }

  void Apply(const Attend& stage) {
    std::vector<cpu::AttentionRun> runs;
    std::vector<std::pair<size_t, int>> tokens;  // Each with the index of its run.
    std::vector<std::pair<size_t, int>> parts;
    for (size_t i = 0; i < segments_.size(); ++i) {
      runs.push_back({.stage = stage,
                      .rows = {rows_.At(segments_[i].first_token, 0), dtype_, rows_.width},
                      .num_tokens = segments_[i].num_tokens,
                      .position = runs_[i].position,
                      .pages = runs_[i].pages,
                      .cache = reinterpret_cast<std::byte*>(pool_) + offsets_.at(stage.name)});
      for (int token = 0; token < runs[i].num_tokens; ++token) tokens.emplace_back(i, token);
      for (int part = 0; part < cpu::NumParts(runs[i]); ++part) parts.emplace_back(i, part);
    }
    workers_.ForEach(std::ssize(tokens), [&](int64_t task, Floats&) {
      cpu::StoreToken(runs[tokens[task].first], tokens[task].second);
    });
    workers_.ForEach(std::ssize(parts), [&](int64_t task, Floats& scratch) {
      cpu::AttendPart(runs[parts[task].first], parts[task].second, scratch);
    });
  }

  // Modulate, LogSigmoid and Scale.
  void Apply(const auto& stage) {
    workers_.ForEach(tokens_, [&](int64_t token, Floats&) { cpu::Apply(stage, rows_, token); });
  }

  const std::shared_ptr<const Network> network_;
  const DType dtype_;
  const int hidden_size_;
  float* const pool_;
  Workers& workers_;
  std::map<const Matrix*, Floats> weights_;
  std::map<std::string, int64_t> offsets_;  // Of each named state, as StateLayout has them.
  cpu::Window last_hidden_ = {};

  // The batch in hand.
  std::vector<Segment> segments_;
  std::span<const TokenRun> runs_;
  int tokens_ = 0;
  std::vector<std::byte> row_bytes_;
  cpu::Rows rows_ = {};
  Floats residuals_;
};

}  // namespace

std::unique_ptr<Runner> MakeRunner(const Program& program, float* pool, Workers& workers,
                                   const std::function<void(int64_t)>& on_loaded) {
  if (const auto* op = std::get_if<Operator>(&program)) {
    return std::make_unique<OperatorRunner>(*op, pool, workers);
  }
  return std::make_unique<NetworkRunner>(std::get<std::shared_ptr<const Network>>(program), pool,
                                         workers, on_loaded);
}

}  // namespace rondo
