#include "server/backend/cuda/stages.h"

#include <optional>
#include <variant>

#include "absl/status/status_macros.h"

namespace rondo::cuda {
namespace {

absl::Status Launched(cudaError_t error) { return Check(error, "launch a kernel"); }

int FirstOf(const std::optional<Columns>& columns) { return columns ? columns->first : kNoColumn; }

// The groups are launched apart, since a grid is as deep as its longest segment.
template <typename Launch>
BoundStage ForWindows(Columns in, const StateLayout::Window& window, Launch launch) {
  return [=, length = window.length, offset = window.offset](const Pass& pass) -> absl::Status {
    for (const auto& [segments, count, longest] : {pass.decode, pass.prefill}) {
      if (count == 0) continue;
      const Windows windows = {pass.rows, in, length, pass.pool + offset, segments, count, longest};
      ABSL_RETURN_IF_ERROR(Launched(launch(windows, pass.queue)));
    }
    return absl::OkStatus();
  };
}

absl::Status Advance(const OperatorView& op, int64_t offset, int out, const Pass& pass) {
  // Slots count from the pool's start, which is moved here.
  const Slot workspace{static_cast<int64_t>(pass.workspace) - offset * SizeOf(DType::kFp32)};
  const BatchPlan::Memory memory = {.segments = pass.prefill.segments + pass.prefill.count,
                                    .pool = pass.pool + offset,
                                    .input = pass.rows.data,
                                    .output = pass.rows.At(0, out),
                                    .workspace = workspace};
  if (pass.decode.count > 0) {
    // No segments among the arguments, which a graph would keep.
    const Batch batch = {.gpu = pass.gpu,
                         .op = op,
                         .segments = pass.decode.segments,
                         .num_segments = pass.decode.count,
                         .pool = memory.pool,
                         .input = memory.input,
                         .output = memory.output,
                         .overlaps = pass.queue.overlaps};
    ABSL_RETURN_IF_ERROR(Launched(LaunchRecurrent(batch, pass.queue.stream)));
  }
  if (pass.scan == nullptr) return absl::OkStatus();
  return Launched(pass.scan->Launch(op, memory, pass.queue.stream));
}

// Takes the stages in order, and with them the parts of the slot and of a page.
class Binder {
 public:
  Binder(const Network& network, BoundLayout& state, Weights& weights,
         const Weights::Progress& progress)
      : network_(network), state_(state), weights_(weights), progress_(progress) {}

  absl::StatusOr<BoundStage> operator()(const Project& stage) {
    ABSL_ASSIGN_OR_RETURN(const std::byte* weight,
                          weights_.Add(stage.weight, network_.dtype, progress_));
    ABSL_ASSIGN_OR_RETURN(const std::byte* bias, weights_.Add(stage.bias, network_.dtype));
    return [=, in = stage.in, out = stage.out](const Pass& pass) {
      return pass.gemm.Enqueue({weight, bias, pass.rows, in, pass.rows, out}, pass.queue);
    };
  }

  absl::StatusOr<BoundStage> operator()(const Normalize& stage) {
    ABSL_ASSIGN_OR_RETURN(const float* weight, weights_.Add(stage.weight));
    const NormalizeArguments bound = {.addend = FirstOf(stage.addend),
                                      .addend_scale = stage.addend_scale,
                                      .out = stage.out,
                                      .weight = weight,
                                      .epsilon = stage.epsilon};
    return [bound](const Pass& pass) {
      NormalizeArguments arguments = bound;
      arguments.rows = pass.rows;
      arguments.residual = pass.residual;
      return Launched(LaunchNormalize(arguments, pass.queue));
    };
  }

  absl::StatusOr<BoundStage> operator()(const Convolve& stage) {
    ABSL_ASSIGN_OR_RETURN(const float* weight, weights_.Add(stage.weight));
    ABSL_ASSIGN_OR_RETURN(const float* bias, weights_.Add(stage.bias));
    return ForWindows(stage.in, state_.layout.windows()[windows_++],
                      [=, out = stage.out.first, activation = stage.activation](
                          const Windows& windows, Queue queue) {
                        return LaunchConvolve({windows, out, weight, bias, activation}, queue);
                      });
  }

  absl::StatusOr<BoundStage> operator()(const Recur& stage) {
    ABSL_ASSIGN_OR_RETURN(OperatorView op, weights_.Add(stage.op));
    const int64_t offset = state_.layout.recurrences()[state_.recurrences.size()].offset;
    state_.recurrences.push_back(op);
    // A token's row serves as both its record and its output.
    const int64_t size = SizeOf(network_.dtype);
    const int64_t row_bytes = RowStride(network_) * size;
    op.record = {.query = stage.query * size,
                 .key = stage.key * size,
                 .value = stage.value * size,
                 .gate = stage.gate * size,
                 .beta = stage.beta * size,
                 .input_bytes = row_bytes,
                 .output_bytes = row_bytes};
    return [=, out = stage.out.first](const Pass& pass) { return Advance(op, offset, out, pass); };
  }

  absl::StatusOr<BoundStage> operator()(const Attend& stage) {
    const Attention& attention = stage.attention;
    AttentionLayer layer = {
        .spec = attention.spec,
        .query = stage.query,
        .key = stage.key,
        .value = stage.value,
        .gate = stage.gate.value_or(kNoColumn),
        .out = stage.out.first,
        .epsilon = attention.epsilon,
        .num_frequencies = static_cast<int>(attention.rotary.frequencies.size()),
        .rotary_scale = attention.rotary.scale,
        .page_offset = state_.layout.kv_caches()[kv_caches_++].offset};
    ABSL_ASSIGN_OR_RETURN(layer.query_norm, weights_.Add(attention.query_norm));
    ABSL_ASSIGN_OR_RETURN(layer.key_norm, weights_.Add(attention.key_norm));
    ABSL_ASSIGN_OR_RETURN(layer.frequencies, weights_.Add(attention.rotary.frequencies));
    return [layer](const Pass& pass) {
      return Launched(LaunchAttention(layer, pass.attention, pass.queue));
    };
  }

  absl::StatusOr<BoundStage> operator()(const Modulate& stage) {
    ABSL_ASSIGN_OR_RETURN(const float* weight, weights_.Add(stage.weight));
    const ModulateArguments bound = {.in = stage.in,
                                     .gate = FirstOf(stage.gate),
                                     .out = stage.out.first,
                                     .activation = stage.activation,
                                     .norm = stage.norm,
                                     .group = stage.group,
                                     .weight = weight,
                                     .epsilon = stage.epsilon};
    return [bound](const Pass& pass) {
      ModulateArguments arguments = bound;
      arguments.rows = pass.rows;
      return Launched(bound.norm == GateNorm::kNone ? LaunchGate(arguments, pass.queue)
                                                    : LaunchGatedNorm(arguments, pass.queue));
    };
  }

  absl::StatusOr<BoundStage> operator()(const LogSigmoid& stage) const {
    return [stage](const Pass& pass) {
      return Launched(LaunchLogSigmoid(pass.rows, stage, pass.queue));
    };
  }

  absl::StatusOr<BoundStage> operator()(const Scale& stage) {
    ABSL_ASSIGN_OR_RETURN(const float* factors, weights_.Add(stage.factors));
    return [factors, columns = stage.columns](const Pass& pass) {
      return Launched(LaunchScale(pass.rows, columns, factors, pass.queue));
    };
  }

 private:
  const Network& network_;
  BoundLayout& state_;
  Weights& weights_;
  const Weights::Progress& progress_;
  size_t windows_ = 0;
  size_t kv_caches_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<BoundStage>> BindStages(const Network& network, BoundLayout& state,
                                                   Weights& weights,
                                                   const Weights::Progress& progress) {
  Binder binder(network, state, weights, progress);
  std::vector<BoundStage> stages;
  for (const Stage& stage : network.stages) {
    ABSL_ASSIGN_OR_RETURN(stages.emplace_back(), std::visit(binder, stage));
  }
  if (network.vocabulary)
    stages.push_back(ForWindows(network.output, state.layout.windows().back(), LaunchSlide));
  return stages;
}

}  // namespace rondo::cuda
