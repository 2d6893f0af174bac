// Decode on the GPU: which stages it fuses, its bits in batches of every size, and its graphs.
#ifdef RONDO_WITH_CUDA

#include <algorithm>
#include <vector>

#include "gtest/gtest.h"
#include "server/backend/cuda/fusion_plan.h"
#include "server/backend/cuda/graph_cache.h"
#include "tests/backend/subject.h"

namespace rondo::test {
namespace {

// Wide enough for a GEMM to have several tiles and to split K. Together, the model types in this
// file have every kind of fusion.
CheckpointSpec WideSpec(const std::string& model_type, DType dtype = DType::kBf16) {
  const bool gdn = model_type == "qwen3_5_text";
  return {.model_type = model_type,
          .dtype = dtype,
          .hidden_size = 640,
          .key_heads = 1,
          .value_heads = gdn ? 4 : 10,
          .key_dim = 128,
          .value_dim = gdn ? 128 : 64,
          .mimo_rank = model_type == "mamba3" ? 4 : 0,
          .mlp_size = 1400,
          .attention_dim = model_type == "mamba3" ? 64 : 32,
          .window = 40};
}

int KernelsOfDecode(const Network& network, const cuda::Gpu& gpu = {90, 132}) {
  return static_cast<int>(std::ranges::count(cuda::PlanFusion(network, gpu), cuda::Fused::kNo));
}

TEST(FusionPlanTest, LeavesOnlyProductsMixersAndTheOuterNorms) {
  for (const char* type : {"qwen3_5_text", "granitemoehybrid"}) {
    EXPECT_EQ(KernelsOfDecode(Subject({WideSpec(type)}).network()), 2 * 5 + 2) << type;
  }
  EXPECT_EQ(KernelsOfDecode(Subject({WideSpec("mamba2")}).network()), 2 * 3 + 2);
}

// Each block is left with six products, two recurrences, attention, MemoryInputs and a norm.
TEST(FusionPlanTest, FusesActivationsAndResidualAdditionsIntoProducts) {
  EXPECT_EQ(KernelsOfDecode(Subject({WideSpec("echo")}).network()), 2 * 11 + 2);
}

TEST(FusionPlanTest, FusesTheNormsOnBothSidesOfExperts) {
  const Subject subject({{.model_type = "qwen3_5_moe_text", .dtype = DType::kBf16, .experts = 4}});
  const std::vector<Stage>& stages = subject.network().stages;
  const auto experts = std::ranges::find_if(
      stages, [](const Stage& stage) { return std::holds_alternative<Experts>(stage); });
  const std::vector<cuda::Fused> plan = cuda::PlanFusion(subject.network(), {90, 132});
  EXPECT_EQ(plan.at(experts - stages.begin() - 1), cuda::Fused::kIntoBoth);
  EXPECT_EQ(plan.at(experts - stages.begin() + 1), cuda::Fused::kIntoPrevious);
}

TEST(FusionPlanTest, DefersNoNormInFp16AndFusesNothingOnOtherGpus) {
  const Subject subject({WideSpec("mamba2", DType::kFp16)});
  EXPECT_EQ(KernelsOfDecode(subject.network()), 2 * 5 + 1);
  EXPECT_EQ(KernelsOfDecode(subject.network(), {80, 108}), std::ssize(subject.network().stages));
}

TEST(FusionPlanTest, KeepsAResultThatALaterStageReads) {
  const Subject subject({WideSpec("mamba2")});
  Network network = subject.network();
  // The second layer's input is now also read after its first product.
  const auto product = network.stages.begin() + 7;
  const Columns input = std::get<Project>(*product).in;
  network.stages.insert(product + 2, LogSigmoid{input});
  EXPECT_EQ(cuda::PlanFusion(subject.network(), {90, 132})[6], cuda::Fused::kIntoBoth);
  EXPECT_EQ(cuda::PlanFusion(network, {90, 132})[6], cuda::Fused::kNo);
}

class CudaDecodeTest : public GpuTest {};

// The batch sizes reach each of the decode GEMM's kBlockRows, several blocks of rows, both heights
// of a recurrence's bands, and both fused and separate convolutions.
TEST_F(CudaDecodeTest, ASessionHasTheSameBitsInAnyBatch) {
  constexpr int kTokens = 5;
  constexpr int kMostSessions = 150;
  for (const char* type : {"qwen3_5_text", "granitemoehybrid", "echo", "mamba3"}) {
    SCOPED_TRACE(type);
    const Subject subject({WideSpec(type)});
    const Bytes tokens = subject.Tokens(kTokens, 0);
    ProgramRig rig(Device::kCuda, subject.program(),
                   {.slots = kMostSessions, .batch_tokens = 1024});
    Bytes alone;
    for (int i = 0; i < kTokens; ++i) {
      alone = rig.Advance({{i == 0 ? kZeros : 0, 0, kDecode, subject.Slice(tokens, i, 1),
                            Readout::kLastLogits}})[0];
    }
    const std::vector<float> state = rig.Export(0);
    const Step whole = {kZeros, 0, kDecode, tokens, Readout::kLastLogits};
    EXPECT_TRUE(subject.IsClose(
        alone, ProgramRig(Device::kCpu, subject.program(), {}).Advance({whole})[0], whole.readout));

    for (const int sessions : {1, 4, 12, 20, 30, 50, kMostSessions}) {
      for (const bool with_prefill : {false, true}) {
        std::vector<Step> runs;
        for (int slot = 1; slot < sessions; ++slot) {
          const bool prefills = with_prefill && slot == 2;
          runs.push_back({kZeros, slot, prefills ? kPrefill : kDecode,
                          subject.Tokens(prefills ? 70 : 1 + slot % 3, slot),
                          Readout::kLastLogits});
        }
        runs.push_back(whole);
        EXPECT_TRUE(rig.Advance(runs).back() == alone) << sessions << " sessions";
        EXPECT_TRUE(rig.Export(0) == state) << sessions << " sessions";
      }
    }
  }
}

TEST_F(CudaDecodeTest, WorkWhoseGraphCannotBeBuiltStillRuns) {
  const cuda::Stream stream = cuda::MakeStream(cuda::Priority::kHigh).value();
  const auto flag = cuda::AllocatePinned<uint8_t>(1, "a test").value();
  cuda::GraphCache graphs;
  for (const bool capturable : {false, true}) {
    const auto enqueue = [&](cudaStream_t on) -> absl::Status {
      // Synchronising the stream makes its capture fail.
      if (!capturable) {
        ABSL_RETURN_IF_ERROR(cuda::Check(cudaStreamSynchronize(on), "wait"));
      }
      return cuda::Check(cudaMemsetAsync(flag.get(), 1, 1, on), "set a flag");
    };
    const cuda::GraphCache::Size size = {1, capturable ? 1 : 2};
    for (int launch = 0; launch < 2; ++launch) {
      flag[0] = 0;
      ASSERT_EQ(graphs.Launch(size, stream.get(), enqueue), absl::OkStatus());
      ASSERT_EQ(cudaStreamSynchronize(stream.get()), cudaSuccess);
      EXPECT_EQ(flag[0], 1);
      EXPECT_EQ(cudaGetLastError(), cudaSuccess);
      EXPECT_EQ(graphs.Has(size), capturable);
    }
  }
}

}  // namespace
}  // namespace rondo::test

#endif
