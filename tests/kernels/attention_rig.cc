#include "tests/kernels/attention_rig.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/reference/attention.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using cuda::Check;

constexpr int kPatternRows = 509;  // A prime, so that no two pages of a session are alike.
constexpr uint8_t kNanByte = 0xff;

int PatternRow(int session, int position) { return (session * 101 + position) % kPatternRows; }

Attention RandomAttention(const AttentionShape& shape, bool unit_weights) {
  // Scores have a deviation of about 2, so that a few keys stand out.
  Attention attention = {.spec = {.query_heads = shape.query_heads,
                                  .key_heads = shape.key_heads,
                                  .head_dim = shape.head_dim,
                                  .scale = 2 / std::sqrt(static_cast<float>(shape.head_dim)),
                                  .window = shape.window},
                         .epsilon = 0.01F,
                         .rotary = {.scale = unit_weights ? 1 : 1.1F}};
  std::mt19937 random(1);
  std::uniform_real_distribution<float> weight(0.5F, 1.5F);
  for (int i = 0; shape.norms && i < shape.head_dim; ++i) {
    attention.query_norm.push_back(unit_weights ? 1 : weight(random));
    attention.key_norm.push_back(unit_weights ? 1 : weight(random));
  }
  for (int i = 0; i < shape.rotary_dim; i += 2) {
    attention.rotary.frequencies.push_back(
        std::pow(1e4F, -static_cast<float>(i) / shape.rotary_dim));
  }
  return attention;
}

absl::Status Fill(void* data, uint8_t byte, int64_t bytes) {
  return Check(cudaMemset(data, byte, bytes), "fill memory");
}

absl::Status Synchronize() { return Check(cudaDeviceSynchronize(), "run a kernel"); }

}  // namespace

double AttentionTolerance(DType dtype) {
  return dtype == DType::kFp32 ? 1e-5 : dtype == DType::kFp16 ? 5e-4 : 4e-3;
}

AttentionRig::AttentionRig(const Options& options)
    : options_(options), attention_(RandomAttention(options.shape, options.unit_weights)) {
  const AttentionShape& shape = options.shape;
  int width = 0;
  // A gap before each range of columns keeps it no better aligned than a network promises.
  const auto columns = [&](int heads) {
    width += kColumnAlignment + heads * shape.head_dim;
    return width - heads * shape.head_dim;
  };
  layer_ = {.spec = attention_.spec,
            .query = columns(shape.query_heads),
            .key = columns(shape.key_heads),
            .value = columns(shape.key_heads),
            .gate = shape.gate ? columns(shape.query_heads) : cuda::kNoColumn,
            .out = columns(shape.query_heads),
            .epsilon = attention_.epsilon,
            .num_frequencies = shape.rotary_dim / 2,
            .rotary_scale = attention_.rotary.scale};
  batch_.rows = {.dtype = shape.dtype, .stride = width};

  pattern_.assign(kPatternRows * RowBytes(), std::byte{kNanByte});
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  for (int row = 0; row < kPatternRows; ++row) {
    for (int column = 0; column < layer_.out; ++column) {
      StoreElement(shape.dtype, normal(random), &pattern_[row * RowBytes()], column);
    }
  }
}

absl::StatusOr<AttentionRig> AttentionRig::Make(const Options& options) {
  AttentionRig rig(options);
  ABSL_RETURN_IF_ERROR(rig.Allocate());
  return rig;
}

int64_t AttentionRig::LayerBytes() const {
  const AttentionShape& shape = options_.shape;
  return SizeOf(shape.dtype) * 2 * shape.key_heads * kPageTokens * shape.head_dim;
}

absl::Status AttentionRig::Allocate() {
  constexpr std::string_view kPurpose = "an attention rig";
  cudaDeviceProp properties;
  ABSL_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, 0), "query the GPU"));
  batch_.gpu = cuda::GpuOf(properties);
  if (options_.portable) batch_.gpu.compute_capability = 80;

  if (options_.shape.norms) {
    ABSL_ASSIGN_OR_RETURN(query_norm_, cuda::Upload<float>(attention_.query_norm, kPurpose));
    ABSL_ASSIGN_OR_RETURN(key_norm_, cuda::Upload<float>(attention_.key_norm, kPurpose));
  }
  if (options_.shape.rotary_dim > 0) {
    ABSL_ASSIGN_OR_RETURN(frequencies_,
                          cuda::Upload<float>(attention_.rotary.frequencies, kPurpose));
  }
  layer_.query_norm = query_norm_.get();
  layer_.key_norm = key_norm_.get();
  layer_.frequencies = frequencies_.get();

  std::vector<Page> pages(options_.sessions * SessionPages());
  for (int64_t i = 0; i < std::ssize(pages); ++i) {
    pages[i] = Page{options_.first_page_offset + i * PageBytes()};
  }
  std::ranges::shuffle(pages, std::mt19937(3));
  ABSL_ASSIGN_OR_RETURN(pages_, cuda::Upload<Page>(pages, kPurpose));
  const int64_t pool_bytes = options_.first_page_offset + std::ssize(pages) * PageBytes();
  const int64_t workspace_bytes = cuda::AttentionWorkspaceBytes(
      layer_.spec, batch_.gpu, options_.workspace_rows.value_or(options_.rows));
  ABSL_ASSIGN_OR_RETURN(pool_, cuda::AllocateDevice<std::byte>(pool_bytes, kPurpose));
  ABSL_ASSIGN_OR_RETURN(workspace_, cuda::AllocateDevice<std::byte>(workspace_bytes, kPurpose));
  ABSL_ASSIGN_OR_RETURN(rows_,
                        cuda::AllocateDevice<std::byte>(options_.rows * RowBytes(), kPurpose));
  ABSL_ASSIGN_OR_RETURN(places_, cuda::AllocateDevice<cuda::TokenPlace>(options_.rows, kPurpose));
  ABSL_ASSIGN_OR_RETURN(device_pattern_, cuda::Upload<std::byte>(pattern_, kPurpose));
  batch_.rows.data = rows_.get();
  batch_.pool = pool_.get();
  batch_.places = places_.get();
  batch_.workspace = {workspace_.get(), static_cast<size_t>(workspace_bytes)};
  ABSL_RETURN_IF_ERROR(Fill(workspace_.get(), kNanByte, workspace_bytes));
  return FillPool(kNanByte);
}

absl::Status AttentionRig::FillPool(uint8_t byte) {
  return Fill(&pool_[options_.first_page_offset], byte,
              options_.sessions * SessionPages() * PageBytes());
}

absl::Status AttentionRig::Load(std::span<const Run> runs, int decode_rows) {
  ABSL_RETURN_IF_ERROR(Synchronize());
  std::vector<cuda::TokenPlace> places;
  prefills_.clear();
  batch_.decode_rows = decode_rows;
  ABSL_RETURN_IF_ERROR(Fill(rows_.get(), kNanByte, decode_rows * RowBytes()));
  for (const Run& run : runs) {
    const Page* pages = &pages_[run.session * SessionPages()];
    if (run.phase == Phase::kPrefill) {
      places.resize(std::max<size_t>(places.size(), decode_rows));
      prefills_.push_back({{pages, run.position}, static_cast<int>(places.size()), run.tokens});
    } else {
      batch_.decode_rows = std::max<int>(decode_rows, places.size() + run.tokens);
    }
    for (int done = 0; done < run.tokens;) {
      const int first = PatternRow(run.session, run.position + done);
      const int count = std::min(run.tokens - done, kPatternRows - first);
      ABSL_RETURN_IF_ERROR(
          Check(cudaMemcpy(&rows_[places.size() * RowBytes()], &device_pattern_[first * RowBytes()],
                           count * RowBytes(), cudaMemcpyDeviceToDevice),
                "copy tokens"));
      for (const int end = done + count; done < end; ++done) {
        places.push_back({pages, run.position + done});
      }
    }
  }
  places.resize(std::max<size_t>(places.size(), decode_rows));
  batch_.rows.count = static_cast<int>(places.size());
  ABSL_RETURN_IF_ERROR(Check(cudaMemcpy(places_.get(), places.data(),
                                        std::span(places).size_bytes(), cudaMemcpyHostToDevice),
                             "copy places"));
  return Synchronize();
}

absl::Status AttentionRig::SpoilValue(int row) const {
  return Fill(batch_.rows.At(row, layer_.value), kNanByte, SizeOf(batch_.rows.dtype));
}

absl::Status AttentionRig::Launch(int layer, cudaStream_t stream) const {
  cuda::AttentionLayer placed = layer_;
  placed.page_offset = layer * LayerBytes();
  cuda::AttentionBatch batch = batch_;
  batch.prefills = prefills_;
  return Check(cuda::LaunchAttention(placed, batch, {stream, cuda::CanOverlap(batch.gpu)}),
               "launch attention");
}

absl::StatusOr<std::vector<double>> AttentionRig::Outputs(int first_row, int count) const {
  ABSL_RETURN_IF_ERROR(Synchronize());
  const AttentionShape& shape = options_.shape;
  const int64_t bytes = SizeOf(shape.dtype) * shape.query_heads * shape.head_dim;
  std::vector<std::byte> outputs(count * bytes);
  ABSL_RETURN_IF_ERROR(
      Check(cudaMemcpy2D(outputs.data(), bytes, batch_.rows.At(first_row, layer_.out), RowBytes(),
                         bytes, count, cudaMemcpyDeviceToHost),
            "copy outputs"));
  return Widen(shape.dtype, outputs);
}

absl::StatusOr<std::vector<double>> AttentionRig::Attend(std::span<const Run> runs) {
  ABSL_RETURN_IF_ERROR(Load(runs));
  ABSL_RETURN_IF_ERROR(Launch(options_.layers - 1, nullptr));
  return Outputs(0, batch_.rows.count);
}

std::vector<double> AttentionRig::Expected(int session, int position, int tokens) const {
  const AttentionShape& shape = options_.shape;
  const std::vector<double> pattern = Widen(shape.dtype, pattern_);
  reference::KeyValueCache cache;
  std::vector<double> outputs;
  for (int p = 0; p < position + tokens; ++p) {
    const auto heads = [&](int column, size_t count) {
      return std::span(&pattern[PatternRow(session, p) * batch_.rows.stride + column],
                       count * shape.head_dim);
    };
    reference::AttentionInputs token = {.query = heads(layer_.query, shape.query_heads),
                                        .key = heads(layer_.key, shape.key_heads),
                                        .value = heads(layer_.value, shape.key_heads)};
    if (shape.gate) token.gate = heads(layer_.gate, shape.query_heads);
    if (p < position) {
      reference::Append(attention_, shape.dtype, token, cache);
    } else {
      const std::vector<double> output = reference::Attend(attention_, shape.dtype, token, cache);
      outputs.insert(outputs.end(), output.begin(), output.end());
    }
  }
  return outputs;
}

}  // namespace rondo::test
