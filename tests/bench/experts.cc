// Times the experts of one layer of Qwen3.5-35B-A3B, from the router's logits on, beside their
// floor. docs/experts.md has the results.
#include <algorithm>
#include <iostream>
#include <set>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "kernels/cpu/routing.h"
#include "tests/bench/timer.h"
#include "tests/kernels/experts_rig.h"

namespace rondo::bench {
namespace {

constexpr Routing kRouting = {.experts = 256, .chosen = 8, .shared = SharedExpert::kGated};
constexpr int kColumns = 2048;
constexpr int kWidth = 512;
constexpr DType kType = DType::kBf16;

// Of an H100.
constexpr double kBytesPerMicrosecond = 3.0e6;
constexpr double kFlopsPerMicrosecond = 790e6;

// One read of the experts that the tokens choose, or their 16-bit products if those take longer.
double FloorMicroseconds(const Experts& stage, std::span<const float> logits) {
  std::set<int> touched;
  std::vector<ExpertChoice> choices(kRouting.all_chosen());
  const int64_t tokens = std::ssize(logits) / kRouting.logits();
  for (int64_t token = 0; token < tokens; ++token) {
    cpu::Route(kRouting, logits.subspan(token * kRouting.logits()), {}, choices);
    for (const ExpertChoice& choice : choices) touched.insert(choice.expert);
  }
  const Expert& expert = stage.experts.front();
  const double bytes = WeightBytes(expert.up, kType) + WeightBytes(expert.down, kType);
  const double flops = 6.0 * kColumns * kWidth * kRouting.all_chosen() * tokens;
  return std::max(bytes * touched.size() / kBytesPerMicrosecond, flops / kFlopsPerMicrosecond);
}

absl::Status TimeExperts(const test::WeightFormat& format, const std::vector<int>& batches,
                         const cuda::Gpu& gpu) {
  constexpr int kLayers = 4;  // Even one token's experts then exceed the L2 cache.
  const test::RandomExperts experts({kRouting, kColumns, kWidth, true, format, 1});
  test::ExpertsRig rig;
  ABSL_RETURN_IF_ERROR(rig.Load(experts, kType, kLayers));
  const int64_t most = std::ranges::max(batches);
  const std::vector<std::byte> some = test::RandomElements(kType, 65537, 1);
  std::vector<std::byte> inputs;
  while (std::ssize(inputs) < most * kColumns * SizeOf(kType)) {
    inputs.insert(inputs.end(), some.begin(), some.end());
  }
  const std::vector<std::byte> bytes =
      test::RandomElements(DType::kFp32, most * kRouting.logits(), 2);
  for (const int64_t tokens : batches) {
    const std::span logits(reinterpret_cast<const float*>(bytes.data()),
                           tokens * kRouting.logits());
    ABSL_RETURN_IF_ERROR(
        rig.SetBatch(std::span(inputs).first(tokens * kColumns * SizeOf(kType)), logits));
    const int launches = tokens <= 128 ? 8 * kLayers : kLayers;
    ABSL_ASSIGN_OR_RETURN(const double time, Microseconds([&](cudaStream_t stream) {
                            absl::Status status;
                            for (int i = 0; i < launches; ++i)
                              status.Update(rig.Enqueue(gpu, stream));
                            return status;
                          }));
    std::cout << absl::StrFormat("%s\t%d\t%.1f\t%.1f\n", format.name, tokens, time / launches,
                                 FloorMicroseconds(experts.stage(), logits))
              << std::flush;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) {
  namespace test = rondo::test;
  std::vector<int> batches = {1, 2, 4, 8, 32, 128, 512, 2048, 8192};
  std::vector<std::string> names = {"bf16", "fp8_block", "int4_group"};
  bool portable = false;
  CLI::App app("Times one layer's experts on the GPU.");
  app.add_option("--tokens", batches, "The sizes of batch")->check(CLI::Range(1, 1 << 15));
  app.add_option("--weights", names, "Their formats")->check(CLI::IsMember(std::vector(names)));
  app.add_flag("--portable", portable, "Use the kernels of GPUs other than Hopper");
  CLI11_PARSE(app, argc, argv);

  cudaDeviceProp properties = {};
  absl::Status status = rondo::cuda::Check(cudaGetDeviceProperties(&properties, 0), "find a GPU");
  rondo::cuda::Gpu gpu = rondo::cuda::GpuOf(properties);
  if (portable) gpu.compute_capability = 80;
  std::cout << "weights\ttokens\tus\tfloor_us\n";
  for (const auto& format : {test::kBf16Weights, test::kFp8BlockWeights, test::kInt4GroupWeights}) {
    if (!status.ok() || std::ranges::count(names, format.name) == 0) continue;
    status = rondo::bench::TimeExperts(format, batches, gpu);
  }
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
