// Runs the CUDA attention kernels directly, for their tests and their benchmark.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/attention/launch.h"
#include "server/backend/cuda/handles.h"

namespace rondo::test {

// An attention layer with random weights.
struct AttentionShape {
  DType dtype = DType::kBf16;
  int query_heads;
  int key_heads;
  int head_dim;
  int window = 0;
  int rotary_dim = 0;
  bool norms = false;
  bool gate = false;
};

// The limit on an output's relative error, in the Euclidean norm.
double AttentionTolerance(DType dtype);

// A pool of shuffled pages, in which each session has its own. A token's inputs are random, and
// follow from its session and position. The pool, the workspace and the outputs start as NaN.
class AttentionRig {
 public:
  struct Options {
    AttentionShape shape;
    int sessions = 1;
    int context = 0;  // The most tokens of a session.
    int rows = 0;     // The most rows of a batch.
    int layers = 2;   // Copies of the layer in a page.
    int64_t first_page_offset = 0;
    std::optional<int> workspace_rows;  // Sizes the workspace, instead of `rows`.
    bool portable = false;              // Takes the kernels of a GPU older than Hopper.
    // Makes norms and rotations keep the queries' spread, however often a batch is launched.
    bool unit_weights = false;
  };

  struct Run {
    int session;
    int position;
    int tokens;
    Phase phase;
  };

  static absl::StatusOr<AttentionRig> Make(const Options& options);

  // Uploads a batch. Its decodes must come first, and are padded to `decode_rows` rows.
  absl::Status Load(std::span<const Run> runs, int decode_rows = 0);
  // After Load: makes the first channel of a row's first value head NaN.
  absl::Status SpoilValue(int row) const;
  absl::Status Launch(int layer, cudaStream_t stream) const;
  // Waits for the GPU, and returns the outputs of some rows.
  absl::StatusOr<std::vector<double>> Outputs(int first_row, int count) const;

  // Load, Launch of the last layer, and Outputs of every row.
  absl::StatusOr<std::vector<double>> Attend(std::span<const Run> runs);

  // What the float64 reference gives.
  std::vector<double> Expected(int session, int position, int tokens) const;

  absl::Status FillPool(uint8_t byte);
  void ForceSplits(int splits) { batch_.forced_splits = splits; }

 private:
  explicit AttentionRig(const Options& options);

  absl::Status Allocate();
  int64_t RowBytes() const { return batch_.rows.stride * SizeOf(batch_.rows.dtype); }
  int64_t LayerBytes() const;
  int64_t SessionPages() const { return PagesFor(options_.context); }
  int64_t PageBytes() const { return options_.layers * LayerBytes(); }

  Options options_;
  Attention attention_;
  cuda::AttentionLayer layer_{};
  cuda::AttentionBatch batch_{};
  std::vector<cuda::PrefillRun> prefills_;
  std::vector<std::byte> pattern_;  // Rows, which each session repeats from a start of its own.

  cuda::DeviceArray<float> query_norm_;
  cuda::DeviceArray<float> key_norm_;
  cuda::DeviceArray<float> frequencies_;
  cuda::DeviceArray<std::byte> device_pattern_;
  cuda::DeviceArray<std::byte> rows_;
  cuda::DeviceArray<std::byte> pool_;
  cuda::DeviceArray<std::byte> workspace_;
  cuda::DeviceArray<Page> pages_;
  cuda::DeviceArray<cuda::TokenPlace> places_;
};

}  // namespace rondo::test
