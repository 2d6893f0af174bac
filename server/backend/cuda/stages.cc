#include "server/backend/cuda/stages.h"

#include <algorithm>
#include <optional>
#include <variant>

#include "absl/status/status_macros.h"
#include "kernels/cuda/attention/latent.h"
#include "server/backend/cuda/expert_stages.h"
#include "server/backend/cuda/quantized_gemm.h"

namespace rondo::cuda {
namespace {

absl::Status Launched(cudaError_t error) { return Check(error, "launch a kernel"); }

int FirstOf(const std::optional<Columns>& columns) { return columns ? columns->first : kNoColumn; }

// The rows from `first` on.
Rows RowsFrom(const Rows& rows, int first) {
  return {rows.dtype, rows.At(first, 0), rows.stride, rows.count - first};
}

// Whether the GEMM before a Convolve runs it for the decode group, which needs all those rows in
// one block. The bits are the same either way.
bool ProductConvolves(const Pass& pass, int most_rows) {
  return pass.fused_rows > 0 && pass.fused_rows <= most_rows &&
         pass.decode.count <= ProductFusion::MostConvolvedSegments(pass.fused_rows);
}

// Whether a ScanNorm applies. It does not if prefill's GEMMs also take decode's rows, for which
// nothing would start the norm.
bool ScanNormalizes(const Pass& pass) { return pass.decode.count == 0 || pass.fused_rows > 0; }

// A batch's partial sums of squares start with those of its fused rows. These are the others.
float* PrefillSquares(float* squares, const Pass& pass) {
  return squares + int64_t{pass.fused_rows} * DeferredNorm::kMaxParts;
}

// Binds a stage with a window. The decode and prefill groups have a launch each, because a grid's
// size follows its longest segment.
template <typename Launch>
BoundStage ForWindows(Columns in, const StateLayout::Window& window, int most_fused_rows,
                      Launch launch) {
  return [=, length = window.length, offset = window.offset](const Pass& pass) -> absl::Status {
    for (const Pass::Group* group : {&pass.decode, &pass.prefill}) {
      if (group->count == 0 || (group == &pass.decode && ProductConvolves(pass, most_fused_rows))) {
        continue;
      }
      const Windows windows = {pass.rows,       in,           length,        pass.pool + offset,
                               group->segments, group->count, group->longest};
      ABSL_RETURN_IF_ERROR(Launched(launch(windows, pass.checkpoints, pass.queue)));
    }
    return absl::OkStatus();
  };
}

// Runs a Project, with one GEMM for decode's rows and one for prefill's. It fills in the rows of
// `product`. `gemm` is the pass's own, or a QuantizedGemm.
absl::Status Multiply(Product product, const FusedProduct& fused, const Pass& pass, auto&& gemm) {
  if (pass.fused_rows > 0) {
    product.in = product.out = {pass.rows.dtype, pass.rows.data, pass.rows.stride, pass.fused_rows};
    ProductFusion fusion = fused.fusion;
    fusion.normalize.residual = pass.residual;
    Windows& windows = fusion.convolve.windows;
    windows.pool = pass.pool + fused.window_offset;
    windows.segments = pass.decode.segments;
    windows.num_segments = pass.decode.count;
    if (fusion.epilogue == Epilogue::kConvolve && !ProductConvolves(pass, fused.convolved_rows)) {
      fusion.epilogue = Epilogue::kStore;
    }
    ABSL_RETURN_IF_ERROR(gemm.Enqueue(product, pass.queue, fusion));
  }
  product.in = product.out = RowsFrom(pass.rows, pass.fused_rows);
  if (product.in.count == 0) return absl::OkStatus();
  WideFusion fusion = fused.prefill;
  if (fusion.epilogue == Epilogue::kAddToResidual) {
    fusion.residual = pass.residual + int64_t{pass.fused_rows} * product.out_columns.count;
  }
  if (fused.follows_scan_norm && !ScanNormalizes(pass)) fusion.input_norm = {};
  for (WideNorm* norm : {&fusion.input_norm, &fusion.output_norm}) {
    if (norm->squares != nullptr) norm->squares = PrefillSquares(norm->squares, pass);
  }
  return gemm.EnqueuePrefill(product, pass.queue, fusion);
}

ScanNorm ForPass(ScanNorm norm, const Pass& pass) {
  if (norm.weight == nullptr || !ScanNormalizes(pass)) return {};
  // The scan counts rows from the batch's first, and the GEMM from its own first.
  norm.squares = PrefillSquares(norm.squares, pass) - pass.fused_rows;
  norm.pitch = WideNorm::PitchFor(pass.rows.count - pass.fused_rows);
  return norm;
}

absl::Status Advance(const OperatorView& op, int64_t offset, int out, const FusedNorm& norm,
                     const Pass& pass) {
  // The kernels get the pool plus this recurrence's offset within a slot. The workspace has no such
  // offset, so it is taken off again.
  const Slot workspace =
      pass.workspace == kNoSlot
          ? kNoSlot
          : Slot{static_cast<int64_t>(pass.workspace) - offset * SizeOf(DType::kFp32)};
  const BatchPlan::Memory memory = {.segments = pass.prefill.segments + pass.prefill.count,
                                    .pool = pass.pool + offset,
                                    .input = pass.rows.data,
                                    .output = pass.rows.At(0, out),
                                    .workspace = workspace,
                                    .checkpoints = pass.checkpoints,
                                    .overlaps = pass.queue.overlaps,
                                    .norm = ForPass(norm.prefill, pass)};
  if (pass.decode.count > 0) {
    // The segments are not copied into the kernel's arguments, because a graph would keep those.
    const Batch batch = {.gpu = pass.gpu,
                         .op = op,
                         .segments = pass.decode.segments,
                         .num_segments = pass.decode.count,
                         .longest_segment = pass.decode.longest,
                         .pool = memory.pool,
                         .input = memory.input,
                         .output = memory.output,
                         .overlaps = pass.queue.overlaps};
    ABSL_RETURN_IF_ERROR(Launched(LaunchRecurrent(
        batch, pass.fused_rows > 0 ? norm.decode : OutputNorm{}, pass.queue.stream)));
  }
  if (pass.scan == nullptr) return absl::OkStatus();
  return Launched(pass.scan->Launch(op, memory, pass.queue.stream));
}

// Binds the stages in order, and gives each the next of the slot's recurrences or windows, or of
// the KV caches.
class Binder {
 public:
  Binder(const Network& network, int max_tokens, BoundLayout& state, Weights& weights,
         Fusion& fusion, const Weights::Progress& progress)
      : network_(network),
        state_(state),
        weights_(weights),
        fusion_(fusion),
        progress_(progress),
        experts_(network, max_tokens, weights, progress) {}

  absl::StatusOr<BoundStage> Bind(size_t index) {
    index_ = index;
    return std::visit(*this, network_.stages[index]);
  }

  absl::StatusOr<BoundStage> operator()(const Project& stage) {
    ABSL_ASSIGN_OR_RETURN(const std::byte* bias, weights_.Add(stage.bias, network_.dtype));
    Product product = {.bias = bias, .in_columns = stage.in, .out_columns = stage.out};
    if (stage.weight.IsQuantized()) {
      QuantizedWeights& owner = weights_.quantized();
      ABSL_ASSIGN_OR_RETURN(const DeviceMatrix matrix,
                            owner.Add(stage.weight, network_.dtype, progress_));
      return [product, matrix, &owner, &fused = fusion_.OfProject(index_)](const Pass& pass) {
        return Multiply(product, fused, pass, QuantizedGemm(pass.gemm, matrix, owner.scratch()));
      };
    }
    ABSL_ASSIGN_OR_RETURN(product.weight, weights_.Add(stage.weight, network_.dtype, progress_));
    return [product, &fused = fusion_.OfProject(index_)](const Pass& pass) {
      return Multiply(product, fused, pass, pass.gemm);
    };
  }

  absl::StatusOr<BoundStage> operator()(const Normalize& stage) {
    ABSL_ASSIGN_OR_RETURN(const float* weight, weights_.Add(stage.weight));
    NormalizeArguments bound = {.addend = FirstOf(stage.addend),
                                .addend_scale = stage.addend_scale,
                                .out = stage.out,
                                .weight = weight,
                                .epsilon = stage.epsilon};
    const bool fused = fusion_.Fuse(index_, bound);
    if (fused && fusion_.FusesWholeNorm(index_))
      return [](const Pass&) { return absl::OkStatus(); };
    if (fusion_.FusesPrefill(index_)) bound.addend = kNoColumn;
    return [bound, fused](const Pass& pass) {
      const int first = fused ? pass.fused_rows : 0;
      if (first == pass.rows.count) return absl::OkStatus();
      NormalizeArguments arguments = bound;
      arguments.rows = RowsFrom(pass.rows, first);
      arguments.residual = pass.residual + int64_t{first} * bound.out.count;
      return Launched(LaunchNormalize(arguments, pass.queue));
    };
  }

  absl::StatusOr<BoundStage> operator()(const Convolve& stage) {
    ABSL_ASSIGN_OR_RETURN(const float* weight, weights_.Add(stage.weight));
    ABSL_ASSIGN_OR_RETURN(const float* bias, weights_.Add(stage.bias));
    const StateLayout::Window& window = state_.layout.windows()[windows_++];
    const bool fused = fusion_.Fuse(index_,
                                    {{.in = stage.in, .length = window.length},
                                     stage.out.first,
                                     weight,
                                     bias,
                                     stage.activation},
                                    window.offset);
    return ForWindows(stage.in, window, fused ? fusion_.OfProject(index_ - 1).convolved_rows : 0,
                      [=, out = stage.out.first, activation = stage.activation](
                          const Windows& windows, Checkpoints checkpoints, Queue queue) {
                        return LaunchConvolve({windows, out, weight, bias, activation}, checkpoints,
                                              queue);
                      });
  }

  absl::StatusOr<BoundStage> operator()(const Recur& stage) {
    ABSL_ASSIGN_OR_RETURN(OperatorView op, weights_.Add(stage.op));
    const int64_t offset = state_.layout.recurrences()[state_.recurrences.size()].offset;
    state_.recurrences.push_back(op);
    op.record = RecordLayoutOf(stage, RowStride(network_));
    return [=, out = stage.out.first, &norm = fusion_.OfRecur(index_)](const Pass& pass) {
      return Advance(op, offset, out, norm, pass);
    };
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
    AttentionLayer storing = layer;
    storing.spec.query_heads = 0;
    return [layer, storing](const Pass& pass) {
      const auto launch = layer.spec.latent_dim > 0 ? LaunchLatentAttention : LaunchAttention;
      AttentionBatch batch = pass.attention;
      // A guesser's pass has no segments, and each of its rows is another session's.
      if (pass.decode.count > 0) batch.decode_sessions = pass.decode.count;
      if (layer.spec.window > 0) {
        batch.places = pass.in_rings.places;
        batch.prefills = pass.in_rings.prefills;
      }
      return Launched(launch(pass.state_only ? storing : layer, batch, pass.queue));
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
                                     .epsilon = stage.epsilon,
                                     .fp32_in = stage.fp32_in};
    const bool fused = fusion_.Fuse(index_, bound);
    if (fusion_.FusesPrefill(index_)) return [](const Pass&) { return absl::OkStatus(); };
    const bool in_scan = fused && fusion_.OfRecur(index_ - 1).prefill.weight != nullptr;
    return [bound, fused, in_scan](const Pass& pass) {
      if (in_scan && ScanNormalizes(pass)) return absl::OkStatus();
      ModulateArguments arguments = bound;
      arguments.rows = RowsFrom(pass.rows, fused ? pass.fused_rows : 0);
      if (arguments.rows.count == 0) return absl::OkStatus();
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

  absl::StatusOr<BoundStage> operator()(const Transform& stage) {
    ABSL_ASSIGN_OR_RETURN(const float* parameters, weights_.Add(stage.parameters));
    return [parameters, kind = stage.kind, fused = fusion_.Fuse(index_, stage)](const Pass& pass) {
      const bool activated = fused && pass.fused_rows <= ProductFusion::kMaxActivatedRows;
      const Rows rows = RowsFrom(pass.rows, activated ? pass.fused_rows : 0);
      if (rows.count == 0) return absl::OkStatus();
      // Only stages that are never fused read the residual.
      return Launched(LaunchTransform(rows, pass.residual, kind, parameters, pass.queue));
    };
  }

  absl::StatusOr<BoundStage> operator()(const ProjectHeads& stage) { return experts_.Bind(stage); }
  absl::StatusOr<BoundStage> operator()(const Experts& stage) {
    return experts_.Bind(stage, fusion_.OfProject(index_));
  }

 private:
  const Network& network_;
  BoundLayout& state_;
  Weights& weights_;
  Fusion& fusion_;
  const Weights::Progress& progress_;
  ExpertsBinder experts_;
  size_t index_ = 0;
  size_t windows_ = 0;
  size_t kv_caches_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<BoundStage>> BindStages(const Network& network, int max_tokens,
                                                   BoundLayout& state, Weights& weights,
                                                   Fusion& fusion,
                                                   const Weights::Progress& progress) {
  Binder binder(network, max_tokens, state, weights, fusion, progress);
  std::vector<BoundStage> stages;
  for (size_t i = 0; i < network.stages.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(stages.emplace_back(), binder.Bind(i));
  }
  if (network.vocabulary)
    stages.push_back(ForWindows(network.output, state.layout.windows().back(),
                                /*most_fused_rows=*/0, LaunchSlide));
  return stages;
}

}  // namespace rondo::cuda
