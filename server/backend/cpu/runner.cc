#include "server/backend/cpu/runner.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/recurrent.h"
#include "kernels/cpu/stages.h"
#include "kernels/cpu/vectors.h"
#include "kernels/operator_view.h"
#include "server/backend/cpu/expert_stages.h"
#include "server/backend/cpu/guesser.h"
#include "server/backend/cpu/head.h"
#include "server/backend/cpu/weights.h"
#include "server/backend/journal_planner.h"
#include "server/backend/predictions.h"
#include "server/backend/state_layout.h"
#include "server/backend/window_plan.h"

namespace rondo {
namespace {

using Floats = std::vector<float>;

// An operator's packed parameters, and a view that points into them.
struct BoundOperator {
  explicit BoundOperator(const Operator& op)
      : parameters(PackParameters(op)), view(ViewOf(op.spec, parameters.data())) {}
  BoundOperator(const BoundOperator&) = delete;

  const Floats parameters;
  OperatorView view;
};

class OperatorRunner final : public Runner {
 public:
  OperatorRunner(const Operator& op, float* pool, Workers& workers)
      : op_(op), pool_(pool), workers_(workers) {}

  void Run(const std::vector<Segment>& segments, const std::vector<TokenRun>& runs) override {
    const int parts = cpu::NumParts(op_.view.spec);
    workers_.ForEach(std::ssize(segments) * parts, [&](int64_t task, Floats& scratch) {
      const int64_t index = task / parts;
      cpu::AdvancePart({.op = op_.view,
                        .segment = segments[index],
                        .part = static_cast<int>(task % parts),
                        .pool = pool_,
                        .input = runs[index].input,
                        .output = runs[index].output},
                       scratch);
    });
  }

 private:
  const BoundOperator op_;
  float* const pool_;
  Workers& workers_;
};

// Takes the whole batch through one stage after another.
class NetworkRunner final : public Runner {
 public:
  NetworkRunner(std::shared_ptr<const Network> network, float* pool, Slot scratch, Workers& workers,
                std::shared_ptr<const CpuWeights> weights)
      : network_(std::move(network)),
        dtype_(network_->dtype),
        hidden_size_(network_->output.count),
        pool_(pool),
        scratch_(scratch),
        workers_(workers),
        shared_weights_(std::move(weights)),
        weights_(*shared_weights_),
        head_(hidden_size_, [this](std::span<const float> in) { return Logits(in); }, workers) {
    const StateLayout layout = StateLayout(network_);
    ring_ = layout.ring();
    for (const StateLayout::Recurrence& part : layout.recurrences()) {
      offsets_[part.name] = part.offset;
    }
    for (const StateLayout::Window& part : layout.windows()) offsets_[part.name] = part.offset;
    for (const StateLayout::KvCache& part : layout.kv_caches()) offsets_[part.name] = part.offset;
    for (const Stage& stage : network_->stages) {
      if (const auto* recur = std::get_if<Recur>(&stage)) {
        BoundOperator& op = operators_.try_emplace(recur->name, recur->op).first->second;
        op.view.record = RecordLayoutOf(*recur, network_->width);
      }
    }

    if (network_->vocabulary) {
      last_hidden_ = {
          .offset = layout.windows().back().offset, .length = 1, .columns = hidden_size_};
    }
    if (const auto& mtp = network_->mtp) {
      guesser_.emplace(*mtp, weights_.Of(network_->vocabulary->embedding),
                       std::make_unique<NetworkRunner>(
                           std::shared_ptr<const Network>(mtp, &mtp->network),
                           pool + layout.kv_caches().back().offset / SizeOf(DType::kFp32), kNoSlot,
                           workers, shared_weights_));
    }
  }

  void Run(const std::vector<Segment>& segments, const std::vector<TokenRun>& runs) override {
    segments_.clear();
    runs_.clear();
    for (size_t i = 0; i < runs.size(); ++i) {
      if (OnlyDraws(runs[i])) {
        head_.Add(runs[i], cpu::ReadWindow(last_hidden_, segments[i], pool_));
      } else {
        segments_.push_back(segments[i]);
        runs_.push_back(runs[i]);
      }
    }
    if (guesser_) {
      guesser_->Guess(runs_,
                      [&](size_t i) { return cpu::ReadWindow(last_hidden_, segments_[i], pool_); });
    }
    if (!runs_.empty()) Advance();
    head_.Flush();
  }

 private:
  void Advance() {
    tokens_ = 0;
    for (Segment& segment : segments_) {
      segment.first_token = tokens_;
      tokens_ += segment.num_tokens;
    }
    // One more, so that a segment of no tokens has a row to point to.
    row_bytes_.resize((tokens_ + 1) * int64_t{network_->width} * SizeOf(dtype_));
    rows_ = {.data = row_bytes_.data(), .dtype = dtype_, .width = network_->width};
    residuals_.assign(int64_t{tokens_} * hidden_size_, 0);

    for (size_t i = 0; i < runs_.size(); ++i) ReadInput(segments_[i], runs_[i]);
    windows_ = WindowPlan(ring_, runs_, scratch_);
    CopyInPool(windows_.copies_before());
    const bool state_only = OnlyStoresState(runs_);
    last_stage_ = state_only ? &network_->stages[LastStatefulStage(*network_)] : nullptr;
    for (const Stage& stage : network_->stages) {
      std::visit([this](const auto& kind) { Apply(kind); }, stage);
      if (&stage == last_stage_) break;
    }
    CopyInPool(windows_.copies_after());
    if (state_only) return;
    for (size_t i = 0; i < runs_.size(); ++i) WriteOutput(segments_[i], runs_[i]);
  }

  void CopyInPool(std::span<const PoolCopy> copies) const {
    auto* pool = reinterpret_cast<std::byte*>(pool_);
    for (const auto& [from, to, bytes] : copies) std::memcpy(pool + to, pool + from, bytes);
  }

  std::span<float> ResidualOf(int64_t token) {
    return std::span(residuals_).subspan(token * hidden_size_, hidden_size_);
  }

  Floats Logits(std::span<const float> hidden) const {
    Floats logits = weights_.Multiply(network_->vocabulary->head, hidden);
    for (float& logit : logits) logit *= network_->vocabulary->logit_scale;
    return logits;
  }

  void Embed(int32_t id, int64_t token) {
    weights_.Of(network_->vocabulary->embedding).ReadRow(id, ResidualOf(token));
    for (float& x : ResidualOf(token)) x *= network_->vocabulary->embedding_scale;
  }

  void ReadInput(const Segment& segment, const TokenRun& run) {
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

    for (const auto& [tokens, slot] : run.checkpoints) {
      const Segment last_token = {.read_slot = kNoSlot,
                                  .write_slot = slot,
                                  .first_token = segment.first_token + tokens - 1,
                                  .num_tokens = 1};
      cpu::SlideWindow(last_hidden_, last_token, pool_, rows_, network_->output);
    }
    head_.Add(run, cpu::SlideWindow(last_hidden_, segment, pool_, rows_, network_->output));
  }

  void Apply(const Project& stage) {
    const CpuWeights::Group group = {&stage.weight, tokens_};
    weights_.Multiply(
        {&group, 1},
        [&](int64_t token, std::span<float> values) { rows_.Read(token, stage.in, values); },
        [&](int64_t token, int first, std::span<float> products) {
          const int count = static_cast<int>(products.size());
          if (!stage.bias.empty()) {
            for (int i = 0; i < count; ++i) products[i] += stage.bias[first + i];
          }
          rows_.Write(token, {stage.out.first + first, count}, products);
        });
  }

  void Apply(const Normalize& stage) {
    workers_.ForEach(tokens_, [&](int64_t token, Floats&) {
      cpu::Apply(stage, rows_, token, ResidualOf(token).first(stage.out.count));
    });
  }

  void Apply(const Convolve& stage) {
    const cpu::Window window = {offsets_.at(stage.name), stage.taps - 1, stage.in.count};
    for (size_t run = 0; run < segments_.size(); ++run) {
      for (const Segment& piece : CutAtCheckpoints(segments_[run], runs_[run].checkpoints)) {
        const Floats inputs = cpu::SlideWindow(window, piece, pool_, rows_, stage.in);
        workers_.ForEach(piece.num_tokens, [&](int64_t i, Floats&) {
          cpu::Apply(stage, rows_, piece.first_token + i,
                     std::span(inputs).subspan(i * stage.in.count, stage.weight.size()));
        });
      }
    }
  }

  void Apply(const Recur& stage) {
    const OperatorView& op = operators_.at(stage.name).view;
    float* const pool = pool_ + offsets_.at(stage.name);
    const int parts = cpu::NumParts(op.spec);
    workers_.ForEach(std::ssize(segments_) * parts, [&](int64_t task, Floats& scratch) {
      const int64_t run = task / parts;
      for (const Segment& piece : CutAtCheckpoints(segments_[run], runs_[run].checkpoints)) {
        cpu::AdvancePart({.op = op,
                          .segment = piece,
                          .part = static_cast<int>(task % parts),
                          .pool = pool,
                          .input = rows_.At(piece.first_token, 0),
                          .output = rows_.At(piece.first_token, stage.out.first)},
                         scratch);
      }
    });
  }

  void Apply(const Attend& stage) {
    std::vector<cpu::AttentionRun> runs;
    std::vector<std::pair<size_t, int>> tokens;  // Each with the index of its run.
    std::vector<std::pair<size_t, int>> parts;
    for (size_t i = 0; i < segments_.size(); ++i) {
      const WindowPlan::Table table = stage.attention.spec.window > 0
                                          ? windows_.TableOf(i)
                                          : WindowPlan::Table{0, runs_[i].pages};
      runs.push_back({.stage = stage,
                      .rows = {rows_.At(segments_[i].first_token, 0), dtype_, rows_.width},
                      .num_tokens = segments_[i].num_tokens,
                      .position = runs_[i].position,
                      .pages = table.pages,
                      .first_page = table.first_page,
                      .cache = reinterpret_cast<std::byte*>(pool_) + offsets_.at(stage.name)});
      for (int token = 0; token < runs[i].num_tokens; ++token) tokens.emplace_back(i, token);
      for (int part = 0; part < cpu::NumParts(runs[i]); ++part) parts.emplace_back(i, part);
    }
    workers_.ForEach(std::ssize(tokens), [&](int64_t task, Floats&) {
      cpu::StoreToken(runs[tokens[task].first], tokens[task].second);
    });
    if (&stage == std::get_if<Attend>(last_stage_)) return;
    workers_.ForEach(std::ssize(parts), [&](int64_t task, Floats& scratch) {
      cpu::AttendPart(runs[parts[task].first], parts[task].second, scratch);
    });
  }

  CpuBatch Batch() const { return {rows_, tokens_, workers_, weights_}; }
  void Apply(const ProjectHeads& stage) { ApplyProjectHeads(stage, Batch()); }
  void Apply(const Experts& stage) { ApplyExperts(stage, Batch()); }

  void Apply(const Transform& stage) {
    workers_.ForEach(tokens_, [&](int64_t token, Floats&) {
      cpu::Apply(stage, rows_, token, ResidualOf(token));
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
  const Slot scratch_;
  Workers& workers_;
  const std::shared_ptr<const CpuWeights> shared_weights_;  // With the runner of an MTP head.
  const CpuWeights& weights_;
  cpu::Head head_;
  std::optional<cpu::Guesser> guesser_;
  std::map<std::string, int64_t> offsets_;          // Of each named state, as StateLayout has them.
  std::map<std::string, BoundOperator> operators_;  // Of each Recur.
  cpu::Window last_hidden_ = {};
  WindowRing ring_;

  // The batch in hand.
  std::vector<Segment> segments_;
  std::vector<TokenRun> runs_;
  WindowPlan windows_;
  int tokens_ = 0;
  const Stage* last_stage_ = nullptr;  // Where it stops, if it OnlyStoresState.
  std::vector<std::byte> row_bytes_;
  cpu::Rows rows_ = {};
  Floats residuals_;
};

}  // namespace

std::unique_ptr<Runner> MakeRunner(const Program& program, float* pool, Slot scratch,
                                   Workers& workers,
                                   const std::function<void(int64_t)>& on_loaded) {
  if (const auto* op = std::get_if<Operator>(&program)) {
    return std::make_unique<OperatorRunner>(*op, pool, workers);
  }
  const auto& network = std::get<std::shared_ptr<const Network>>(program);
  return std::make_unique<NetworkRunner>(
      network, pool, scratch, workers,
      std::make_shared<const CpuWeights>(*network, workers, on_loaded));
}

}  // namespace rondo
