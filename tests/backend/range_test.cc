// Values at the ends of a dtype's range.
#include <algorithm>
#include <cmath>
#include <vector>

#include "tests/backend/subject.h"

namespace rondo::test::range {
namespace {

class Range : public DeviceTest {};
RONDO_ON_EACH_DEVICE(Range);

// An fp16 checkpoint whose skip connections take the scan's output to several times 65,504.
RandomCheckpoint WithLargeScans(CheckpointSpec spec) {
  spec.dtype = DType::kFp16;
  RandomCheckpoint checkpoint(spec);
  for (auto& [name, tensor] : checkpoint.tensors) {
    const bool skip = name.ends_with(".D");
    if (!skip && !name.ends_with("conv1d.bias")) continue;
    for (int64_t index = 0; index < NumElements(tensor.shape); ++index) {
      StoreElement(DType::kFp16, skip ? 52'000 : 3, tensor.data.data(), index);
    }
  }
  return checkpoint;
}

// Each has a norm after its scan. Without one, the next projection's input is itself beyond fp16.
TEST_P(Range, AScanBeyondFp16GivesTheLogitsOfFp32) {
  for (const CheckpointSpec& spec :
       {CheckpointSpec{.model_type = "mamba2", .key_heads = 1, .key_dim = 128, .value_dim = 64},
        CheckpointSpec{.model_type = "mamba2", .key_dim = 5, .value_dim = 7},
        CheckpointSpec{.model_type = "granitemoehybrid"}}) {
    SCOPED_TRACE(spec.model_type);
    const TemporaryFolder folder;
    ASSERT_EQ(WithLargeScans(spec).Write(folder.path()), absl::OkStatus());
    const auto logits_in = [&](DType dtype) {
      const Model model =
          LoadLanguageModel("m", {.checkpoint = folder.path(), .dtype = dtype}).value();
      ProgramRig rig(GetParam(), model.program, {});
      Bytes prompt(75 * sizeof(int32_t));
      for (size_t at = 0; at < prompt.size(); at += sizeof(int32_t))
        prompt[at] = std::byte(at % 97);
      Bytes logits = rig.Advance({{kZeros, 0, kPrefill, prompt, Readout::kLastLogits}}).front();
      prompt.resize(3 * sizeof(int32_t));
      Extend(logits, rig.Advance({{0, 0, kDecode, prompt, Readout::kLastLogits}}).front());
      return Widen(DType::kFp32, logits);
    };
    const std::vector<double> half = logits_in(DType::kFp16);
    ASSERT_TRUE(std::ranges::all_of(half, [](double logit) { return std::isfinite(logit); }));
    EXPECT_EQ(FindMismatch(half, logits_in(DType::kFp32), 1, 1e-2), std::nullopt);
  }
}

}  // namespace
}  // namespace rondo::test::range
