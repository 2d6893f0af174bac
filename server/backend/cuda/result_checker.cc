#include "server/backend/cuda/result_checker.h"

#include <cstdint>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/cpu/range_check.h"

namespace rondo::cuda {

absl::Status ResultChecker::Allocate(const BackendOptions& options) {
  const int64_t checks = int64_t{options.max_batch_runs} * ResultProbes::kMaxPerRun;
  ABSL_ASSIGN_OR_RETURN(checks_, AllocatePinned<FiniteCheck>(checks, "a lane"));
  return absl::OkStatus();
}

void ResultChecker::Plan(const ResultProbes& model, std::span<const TokenRun> runs,
                         std::span<const Transfer> downloads) {
  constexpr int64_t kMaxHostBytes = 64 << 10;
  const auto is_staged = [this](const std::byte* data) {
    return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(staging_.data()) <
           staging_.size();
  };
  on_host_ = true;
  int64_t bytes = 0;
  for (size_t run = 0; run < runs.size() && on_host_; ++run) {
    const size_t first = probes_.size();
    model.Add(runs[run], runs[run].output, probes_);
    for (const Probe& probe : std::span(probes_).subspan(first)) {
      bytes += probe.bytes;
      on_host_ &= bytes <= kMaxHostBytes && is_staged(probe.data);
    }
  }
  if (on_host_) return;

  probes_.clear();
  for (size_t run = 0; run < runs.size(); ++run) {
    const void* output = downloads.empty() ? runs[run].output : downloads[run].from;
    model.Add(runs[run], static_cast<const std::byte*>(output), probes_);
  }
  for (size_t index = 0; index < probes_.size(); ++index) {
    const Probe& probe = probes_[index];
    checks_[index] = {.data = probe.data, .bytes = probe.bytes, .dtype = probe.dtype};
  }
}

void ResultChecker::AddTo(Work& work) const {
  if (on_host_) return;
  work.download =
      [download = std::move(work.download),
       checks = std::span(checks_.get(), probes_.size())](cudaStream_t stream) -> absl::Status {
    if (download) {
      ABSL_RETURN_IF_ERROR(download(stream));
    }
    return Check(LaunchFiniteChecks(checks, stream), "check results");
  };
}

void ResultChecker::Report() {
  for (size_t index = 0; index < probes_.size(); ++index) {
    const auto& [data, bytes, dtype, not_finite] = probes_[index];
    if (on_host_ ? !cpu::AllFinite(dtype, std::span(data, bytes)) : checks_[index].failed) {
      *not_finite = true;
    }
  }
  probes_.clear();
}

}  // namespace rondo::cuda
