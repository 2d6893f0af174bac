#include "tests/bench/model/kernel_trace.h"

#ifdef RONDO_WITH_CUPTI

#include <cupti.h>
#include <cxxabi.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace rondo::bench {
namespace {

struct TracedKernel {
  std::string name;
  int64_t start;  // In nanoseconds.
  int64_t end;
};

// CUPTI's callbacks take no context.
std::vector<TracedKernel> traced_kernels;

std::string NameOf(const CUpti_ActivityKernel10& kernel) {
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      abi::__cxa_demangle(kernel.name, nullptr, nullptr, nullptr), std::free);
  const std::string name = absl::StrReplaceAll(
      demangled ? demangled.get() : kernel.name,
      {{"void ", ""}, {"rondo::", ""}, {"cuda::", ""}, {"(anonymous namespace)::", ""}});
  return absl::StrFormat("%.70s %dx%dx%d", name.substr(0, name.find('(')), kernel.gridX,
                         kernel.gridY, kernel.gridZ);
}

void LendBuffer(uint8_t** buffer, size_t* bytes, size_t* max_records) {
  *bytes = 8 << 20;
  *buffer = new uint8_t[*bytes];
  *max_records = 0;
}

void ReadBuffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*bytes*/,
                size_t used_bytes) {
  const std::unique_ptr<uint8_t[]> owner(buffer);
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, used_bytes, &record) == CUPTI_SUCCESS) {
    const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel10*>(record);
    traced_kernels.push_back(
        {NameOf(kernel), static_cast<int64_t>(kernel.start), static_cast<int64_t>(kernel.end)});
  }
}

absl::Status CheckCupti(CUptiResult result) {
  if (result == CUPTI_SUCCESS) return absl::OkStatus();
  const char* message = "unknown error";
  cuptiGetResultString(result, &message);
  return absl::InternalError(absl::StrFormat("cannot trace kernels: %s", message));
}

absl::StatusOr<std::vector<TracedKernel>> Trace(absl::FunctionRef<absl::Status()> work) {
  ABSL_RETURN_IF_ERROR(work());
  ABSL_RETURN_IF_ERROR(CheckCupti(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED)));
  return std::exchange(traced_kernels, {});
}

void Print(std::vector<TracedKernel> kernels) {
  struct Total {
    std::string name;
    int launches = 0;
    double charged = 0;  // In microseconds.
    double resident = 0;
  };
  std::ranges::sort(kernels, {}, &TracedKernel::end);
  const int64_t start = std::ranges::min(kernels, {}, &TracedKernel::start).start;
  std::vector<Total> totals;
  int64_t now = start;
  for (const TracedKernel& kernel : kernels) {
    auto total = std::ranges::find(totals, kernel.name, &Total::name);
    if (total == totals.end()) total = totals.insert(total, {kernel.name});
    ++total->launches;
    total->charged += 1e-3 * static_cast<double>(kernel.end - std::exchange(now, kernel.end));
    total->resident += 1e-3 * static_cast<double>(kernel.end - kernel.start);
  }
  absl::PrintF("# launches  total_us   each_us  resident_us  kernel and grid\n");
  for (const auto& [name, launches, charged, resident] : totals) {
    absl::PrintF("# %8d %9.1f %9.2f %12.2f  %s\n", launches, charged, charged / launches,
                 resident / launches, name);
  }
  absl::PrintF("# %8d %9.1f\n", kernels.size(), 1e-3 * static_cast<double>(now - start));
}

}  // namespace

absl::Status PrintKernelTimes(absl::FunctionRef<absl::Status()> work) {
  ABSL_RETURN_IF_ERROR(CheckCupti(cuptiActivityRegisterCallbacks(LendBuffer, ReadBuffer)));
  ABSL_RETURN_IF_ERROR(CheckCupti(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)));
  // The first traced launch of a graph is slow.
  ABSL_RETURN_IF_ERROR(Trace(work).status());
  ABSL_ASSIGN_OR_RETURN(std::vector<TracedKernel> kernels, Trace(work));
  ABSL_RETURN_IF_ERROR(CheckCupti(cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)));
  if (kernels.empty()) return absl::InternalError("CUPTI saw no kernel");
  Print(std::move(kernels));
  return absl::OkStatus();
}

}  // namespace rondo::bench

#else

namespace rondo::bench {

absl::Status PrintKernelTimes(absl::FunctionRef<absl::Status()> /*work*/) {
  return absl::UnimplementedError("--profile needs a build that found CUPTI: see docs/speed.md");
}

}  // namespace rondo::bench

#endif
