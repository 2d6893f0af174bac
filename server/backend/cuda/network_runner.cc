#include "server/backend/cuda/network_runner.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <tuple>
#include <variant>

#include "absl/status/status_macros.h"
#include "kernels/cuda/chunk/split.h"
#include "server/backend/cuda/expert_stages.h"
#include "server/backend/predictions.h"

namespace rondo::cuda {
namespace {

// The lists that are uploaded for each batch. Four are segments, ids, fed tokens and checkpoints.
constexpr int kMaxListUploads = 4 + PageTables::kUploads + Head::kUploads + Guesser::kUploads;
constexpr int kMaxWarmSessions = 256;
constexpr int kMaxWarmDraftingSessions = 32;
// Up to this length, launching a prefill's kernels can take the host longer than they run.
constexpr int kShortPrefillTokens = 512;

// 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on.
int RoundUpSize(int size) {
  const int power = static_cast<int>(std::bit_ceil<unsigned>(size));
  return power > 16 && size <= power / 4 * 3 ? power / 4 * 3 : power;
}

void Extend(std::span<Transfer>& list, const Transfer& transfer) {
  list = {list.data(), list.size() + 1};
  list.back() = transfer;
}

Work::Step CopyByKernel(std::span<const Transfer> transfers) {
  return
      [=](cudaStream_t stream) { return Check(LaunchTransfers(transfers, stream), "copy tokens"); };
}

int64_t ResidualFloats(const Network& network) {
  return network.vocabulary ? network.output.count : 0;
}

}  // namespace

NetworkRunner::NetworkRunner(std::shared_ptr<const Network> network, const BackendOptions& options,
                             const Gpu& gpu, float* pool)
    : network_(std::move(network)),
      max_runs_(options.max_batch_runs),
      max_tokens_(options.max_batch_tokens),
      gpu_(gpu),
      pool_(pool),
      gemm_(gpu, network_->same_bits),
      fusion_(*network_, gpu) {}

int64_t NetworkRunner::MostBytes(const Network& network, const BackendOptions& options) {
  constexpr int64_t kGranuleBytes = 2 << 20;  // What each stage's weights may be rounded up by.
  const int64_t token_bytes =
      RowStride(network) * SizeOf(network.dtype) + ResidualFloats(network) * SizeOf(DType::kFp32);
  return DeviceWeightBytes(network) + std::ssize(network.stages) * kGranuleBytes +
         options.max_batch_tokens * token_bytes + Head::BufferBytes(network) +
         Gemm::kWorkspaceBytes + Fusion::MostBytes(options.max_batch_tokens) +
         ExpertsBinder::MostBytes(network, options.max_batch_tokens) +
         (network.mtp ? Guesser::BufferBytes(*network.mtp, options) : 0) +
         (AttentionLayersOf(network).empty() ? 0 : PageTables::MostBytes(network, options));
}

absl::Status NetworkRunner::Load(const BackendOptions& options, BoundLayout& bound,
                                 const Weights::Progress& progress) {
  const Network& network = *network_;
  ABSL_RETURN_IF_ERROR(fusion_.Allocate(max_tokens_));
  ABSL_ASSIGN_OR_RETURN(stages_,
                        BindStages(network, max_tokens_, bound, weights_, fusion_, progress));
  if (!bound.recurrences.empty()) recurrence_ = bound.recurrences.front().spec;
  page_bytes_ = bound.layout.page_bytes();
  ring_ = bound.layout.ring();
  if (!bound.layout.kv_caches().empty()) {
    ABSL_RETURN_IF_ERROR(page_tables_.emplace().Allocate(network, options, gpu_));
  }
  constexpr std::string_view kPurpose = "a network's batch";
  ABSL_RETURN_IF_ERROR(ids_.Allocate(max_tokens_, kPurpose));
  ABSL_RETURN_IF_ERROR(fed_.Allocate(max_runs_, kPurpose));
  if (const auto& vocabulary = network.vocabulary) {
    ABSL_ASSIGN_OR_RETURN(embedding_, weights_.Add(vocabulary->embedding, network.dtype, progress));
    const std::byte* head = embedding_;
    if (vocabulary->head != vocabulary->embedding) {
      ABSL_ASSIGN_OR_RETURN(head, weights_.Add(vocabulary->head, network.dtype, progress));
    }
    float* const kept_outputs = pool_ + bound.layout.windows().back().offset;
    head_.emplace(network, Head::Sources{head, kept_outputs, ids_.device()});
    ABSL_RETURN_IF_ERROR(head_->Allocate(options));
    if (network.mtp) {
      guesser_.emplace(*network.mtp,
                       Guesser::Sources{embedding_, kept_outputs, ids_.device(),
                                        bound.layout.kv_caches().back().offset},
                       gpu_);
      ABSL_RETURN_IF_ERROR(guesser_->Load(options, weights_, progress));
    }
  }

  rows_ = {.dtype = network.dtype, .stride = RowStride(network)};
  ABSL_ASSIGN_OR_RETURN(
      activations_,
      AllocateDevice<std::byte>(max_tokens_ * rows_.stride * SizeOf(rows_.dtype), kPurpose));
  rows_.data = activations_.get();
  ABSL_ASSIGN_OR_RETURN(residual_,
                        AllocateDevice<float>(max_tokens_ * ResidualFloats(network), kPurpose));
  ABSL_ASSIGN_OR_RETURN(transfers_,
                        AllocatePinned<Transfer>(kMaxListUploads + 2 * max_tokens_, kPurpose));
  ABSL_RETURN_IF_ERROR(segments_.Allocate(
      int64_t{max_runs_} * (1 + BatchPlan::kSegmentsPerRun) + max_tokens_ / kChunkTokens,
      kPurpose));
  ABSL_RETURN_IF_ERROR(checkpoints_.Allocate(max_tokens_));
  return gemm_.Allocate();
}

absl::Status NetworkRunner::CaptureUsualGraphs() {
  ABSL_ASSIGN_OR_RETURN(const Stream stream, MakeStream(Priority::kHigh));
  for (int runs = 1; runs <= std::min({kMaxWarmSessions, max_runs_, max_tokens_}); ++runs) {
    const bool drafts = network_->drafts && runs <= kMaxWarmDraftingSessions;
    for (int tokens = runs; tokens <= runs * (drafts ? kMaxDecodeTokens : 1); ++tokens) {
      const GraphSize size = SizeFor(runs, tokens);
      decode_graphs_.Build(size, stream.get(),
                           std::bind_front(&NetworkRunner::EnqueueDecode, this, size));
    }
  }
  for (int rows = kChunkTokens; rows <= MostGraphPrefillRows(); rows += kChunkTokens) {
    for (int segments = 1; segments <= (recurrence_ ? 2 : 1); ++segments) {
      const GraphSize size = {segments, rows};
      prefill_graphs_.Build(size, stream.get(),
                            std::bind_front(&NetworkRunner::EnqueueShortPrefill, this, size));
    }
  }
  return absl::OkStatus();
}

NetworkRunner::GraphSize NetworkRunner::SizeFor(int runs, int tokens) const {
  return {std::min(RoundUpSize(runs), max_runs_), std::min(RoundUpSize(tokens), max_tokens_)};
}

// Without a chunk scan a prefill has no graph, because its launches depend on its checkpoints.
int NetworkRunner::MostGraphPrefillRows() const {
  if (recurrence_ && !HasChunkScan(*recurrence_, gpu_)) return 0;
  return std::min(kShortPrefillTokens, max_tokens_ / kChunkTokens * kChunkTokens);
}

bool NetworkRunner::HasGraph() const {
  if (short_prefill_) return prefill_graphs_.Has(*short_prefill_);
  return prefill_.count == 0 && decode_graphs_.Has({decode_.count, tokens_});
}

Work NetworkRunner::Advance(BatchJob job, JournalPlanner& planner, Slot workspace) {
  const auto draw_only = std::ranges::stable_partition(job.runs, std::not_fn(OnlyDraws));
  const std::span advancing(job.runs.begin(), draw_only.begin());
  const auto prefills = std::ranges::stable_partition(
      advancing, [](const TokenRun& run) { return run.phase == Phase::kDecode; });
  const int num_decodes = static_cast<int>(advancing.size() - prefills.size());
  const std::vector<Segment> segments = planner.PlanRuns(job.model, job.runs);
  workspace_ = workspace;
  tokens_ = 0;
  state_only_ = OnlyStoresState(advancing);
  short_prefill_.reset();
  if (!advancing.empty()) {
    PlanSegments(advancing, std::span(segments).first(advancing.size()), num_decodes);
  }

  ids_.Clear();
  fed_.Clear();
  uploads_ = {transfers_.get(), 0};
  downloads_ = {&transfers_[kMaxListUploads + max_tokens_], 0};
  for (size_t i = 0; i < advancing.size(); ++i) {
    PlanInputs(job.runs[i], segments[i]);
    PlanOutputs(job.runs[i], segments[i]);
  }

  while (ids_.size() < tokens_) ids_.Add(0);
  for (const Transfer& list : {segments_.Upload(), ids_.Upload(), fed_.Upload()})
    Extend(uploads_, list);
  if (head_) {
    for (const Transfer& list : head_->Plan(job.runs, segments)) Extend(uploads_, list);
  }
  Extend(uploads_, checkpoints_.Plan(advancing, segments, tokens_));
  if (page_tables_) {
    windows_ = WindowPlan(ring_, job.runs, Slot{static_cast<int64_t>(workspace) + kWorkspaceBytes});
    for (const Transfer& list : page_tables_->Plan(job.runs, windows_, tokens_)) {
      Extend(uploads_, list);
    }
  }
  if (guesser_) {
    for (const Transfer& list : guesser_->Plan(job.runs, segments, *page_tables_)) {
      Extend(uploads_, list);
    }
  }

  return {.priority = prefills.empty() ? Priority::kHigh : Priority::kLow,
          .enqueue_on_worker = !HasGraph() || job.copies.size() > Work::kMaxInlineCalls ||
                               (head_ && head_->blocks_when_enqueued()),
          .upload = std::bind_front(&NetworkRunner::CopyIn, this, std::move(job.copies)),
          .compute = [this](cudaStream_t stream) { return Compute(stream); },
          .download = downloads_.empty() ? nullptr : CopyByKernel(downloads_)};
}

void NetworkRunner::UndoSkippedRuns(JournalPlanner& planner) const {
  for (int run = 0; run < fed_.size(); ++run) {
    if (fed_[run].drawn->token.id == kNoToken) planner.Undo(segments_[run]);
  }
}

void NetworkRunner::PlanSegments(std::span<const TokenRun> runs, std::span<const Segment> segments,
                                 int num_decodes) {
  const std::span prefills = segments.subspan(num_decodes);
  tokens_ = segments.back().first_token + segments.back().num_tokens;
  segments_.Clear();
  segments_.Add(segments);
  scan_.reset();
  prefill_ = {};
  if (prefills.empty()) {
    std::tie(decode_.count, tokens_) = SizeFor(num_decodes, tokens_);
    while (segments_.size() < decode_.count) segments_.Add(Segment::Padding());
    return;
  }

  tokens_ = std::max(tokens_, 1);  // A grid cannot be empty.
  decode_rows_ = prefills.front().first_token;
  decode_ = {segments_.device(), num_decodes, kMaxDecodeTokens};
  prefill_ = {segments_.device() + num_decodes, static_cast<int>(prefills.size()),
              std::ranges::max(prefills, {}, &Segment::num_tokens).num_tokens};
  if (recurrence_) {
    scan_.emplace(*recurrence_, gpu_, Phase::kPrefill,
                  std::vector(prefills.begin(), prefills.end()), runs.subspan(num_decodes));
    // If a prefill were split in time, its bits would depend on how the scheduler sliced it. And
    // split prefills run one after another, so only a batch's lone prefill gains from splitting.
    if (network_->same_bits || prefills.size() > 1) scan_->ForceSpans(1);
    segments_.Add(scan_->segments());
  }
  if (segments.size() == 1 && tokens_ <= MostGraphPrefillRows()) {
    tokens_ = RoundUp(tokens_, kChunkTokens);
    short_prefill_ = {scan_ ? static_cast<int>(scan_->segments().size()) : 1, tokens_};
  }
}

void NetworkRunner::PlanInputs(const TokenRun& run, const Segment& segment) {
  const Columns input = network_->input;
  const int64_t bytes = input.count * SizeOf(rows_.dtype);
  for (int token = 0; token < run.num_tokens; ++token) {
    int32_t id = 0;
    if (!head_) {
      Extend(uploads_, {rows_.At(segment.first_token + token, input.first),
                        run.input + token * bytes, bytes});
    } else if (run.drawn != nullptr) {
      fed_.Add(FedToken{run.drawn});
    } else if (token < run.num_tokens - run.head_guesses) {
      id = IdOf(run, token);
    }
    ids_.Add(id);
  }
}

void NetworkRunner::PlanOutputs(const TokenRun& run, const Segment& segment) {
  if (run.readout != Readout::kOutput) return;
  const Columns output = network_->output;
  const int64_t bytes = output.count * SizeOf(rows_.dtype);
  for (int token = 0; token < run.num_tokens; ++token) {
    Extend(downloads_, {run.output + token * bytes,
                        rows_.At(segment.first_token + token, output.first), bytes});
  }
}

absl::Status NetworkRunner::CopyIn(std::span<const PageCopy> copies, cudaStream_t stream) {
  ABSL_RETURN_IF_ERROR(CopyPages(pool_, page_bytes_, copies, stream));
  ABSL_RETURN_IF_ERROR(CopyInPool(pool_, windows_.copies_before(), stream));
  ABSL_RETURN_IF_ERROR(CopyByKernel(uploads_)(stream));
  if (fed_.size() == 0) return absl::OkStatus();
  return Check(LaunchFeed({fed_.device(), fed_.size(), ids_.device(), segments_.device()}, stream),
               "take the tokens drawn");
}

absl::Status NetworkRunner::Compute(cudaStream_t stream) {
  const Queue queue = {stream, CanOverlap(gpu_)};
  if (head_) {
    ABSL_RETURN_IF_ERROR(head_->EnqueueBefore(rows_, gemm_, queue));
  }
  if (guesser_ && guesser_->rows() > 0) {
    ABSL_RETURN_IF_ERROR(guesser_->Enqueue(MakePass(guesser_->rows(), stream)));
  }
  if (tokens_ > 0) {
    ABSL_RETURN_IF_ERROR(ComputeStages(stream));
  }
  if (head_) {
    ABSL_RETURN_IF_ERROR(head_->EnqueueAfter(rows_, gemm_, queue));
  }
  return CopyInPool(pool_, windows_.copies_after(), stream);
}

absl::Status NetworkRunner::ComputeStages(cudaStream_t stream) {
  if (short_prefill_) {
    return prefill_graphs_.Launch(
        *short_prefill_, stream,
        std::bind_front(&NetworkRunner::EnqueueShortPrefill, this, *short_prefill_));
  }
  if (prefill_.count > 0) {
    Pass pass = MakePass(tokens_, stream);
    pass.decode = decode_;
    pass.prefill = prefill_;
    pass.checkpoints = checkpoints_.checkpoints();
    if (scan_) pass.scan = &*scan_;
    // Without same_bits, all rows take prefill's GEMMs, so that the weights are read only once.
    pass.fused_rows = network_->same_bits ? std::min(pass.fused_rows, decode_rows_) : 0;
    pass.attention.decode_rows = decode_rows_;
    if (page_tables_) {
      pass.attention.prefills = page_tables_->in_pages().prefills;
      pass.in_rings = page_tables_->in_rings();
    }
    return EnqueueStages(pass, state_only_);
  }
  const GraphSize size = {decode_.count, tokens_};
  return decode_graphs_.Launch(size, stream,
                               std::bind_front(&NetworkRunner::EnqueueDecode, this, size));
}

absl::Status NetworkRunner::EnqueueDecode(GraphSize size, cudaStream_t stream) {
  Pass pass = MakePass(size.second, stream);
  pass.decode = {segments_.device(), size.first, kMaxDecodeTokens};
  return EnqueueStages(pass);
}

absl::Status NetworkRunner::EnqueueShortPrefill(GraphSize size, cudaStream_t stream) {
  const auto [segments, rows] = size;
  Pass pass = MakePass(rows, stream);
  pass.fused_rows = 0;
  pass.prefill = {segments_.device(), 1, rows};
  pass.checkpoints = checkpoints_.for_graph();
  pass.workspace = kNoSlot;  // Each lane has its own, and a graph runs on any.
  std::optional<BatchPlan> scan;
  if (recurrence_) {
    pass.scan = &scan.emplace(BatchPlan::ForGraph(*recurrence_, gpu_, rows, segments > 1));
  }
  const PrefillRun longest = {.num_tokens = rows};
  pass.attention.decode_rows = 0;
  pass.attention.prefills = pass.in_rings.prefills = {&longest, 1};
  pass.attention.lone_prefill_tokens = &segments_.device()->num_tokens;
  return EnqueueStages(pass);
}

Pass NetworkRunner::MakePass(int rows, cudaStream_t stream) {
  const Rows batch = {rows_.dtype, rows_.data, rows_.stride, rows};
  AttentionBatch attention = {
      .gpu = gpu_, .rows = batch, .pool = reinterpret_cast<std::byte*>(pool_), .decode_rows = rows};
  if (page_tables_) {
    attention.places = page_tables_->in_pages().places;
    attention.workspace = page_tables_->workspace();
  }
  return {.gpu = gpu_,
          .rows = batch,
          .fused_rows = HasDecodeProduct(rows_.dtype, gpu_) ? rows : 0,
          .residual = residual_.get(),
          .pool = pool_,
          .scan = nullptr,
          .workspace = workspace_,
          .attention = attention,
          .in_rings = {page_tables_ ? page_tables_->in_rings().places : nullptr},
          .gemm = gemm_,
          .queue = {.stream = stream, .overlaps = CanOverlap(gpu_)}};
}

absl::Status NetworkRunner::EnqueueStages(Pass pass, bool state_only) {
  if (head_) {
    ABSL_RETURN_IF_ERROR(Check(LaunchEmbed({.dtype = rows_.dtype,
                                            .table = embedding_,
                                            .columns = network_->output.count,
                                            .ids = ids_.device(),
                                            .tokens = pass.rows.count,
                                            .scale = network_->vocabulary->embedding_scale,
                                            .residual = pass.residual},
                                           pass.queue.stream),
                               "embed tokens"));
  }
  const size_t last = state_only ? LastStatefulStage(*network_) : stages_.size() - 1;
  for (size_t index = 0; index <= last; ++index) {
    pass.state_only = state_only && index == last;
    ABSL_RETURN_IF_ERROR(stages_[index](pass));
  }
  return absl::OkStatus();
}

}  // namespace rondo::cuda
