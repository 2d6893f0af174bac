// Loading quantised checkpoints. test_quantized.py compares their results with transformers'.
#include <fstream>
#include <limits>
#include <numeric>
#include <string>
#include <variant>
#include <vector>

#include "gmock/gmock.h"
#include "server/model/checkpoint.h"
#include "tests/model/load_fixture.h"
#include "tests/model/random_quantized.h"

namespace rondo::test {
namespace {

using safetensors::ElementType;

const std::string kDown = "model.layers.1.mlp.down_proj.weight";  // [256, 256].
const std::string kFp8Config = UsualQuantizations().at("fp8");
const std::string kInt4Config = UsualQuantizations().at("int4");

CheckpointSpec QuantizedLlama(const std::string& quantization) {
  return {.model_type = "llama", .hidden_size = 256, .mlp_size = 256, .quantization = quantization};
}

std::string Compressed(const std::string& weights, const std::string& more = "") {
  return R"({"quant_method": "compressed-tensors", )" + more +
         R"("config_groups": {"group_0": {"weights": {)" + weights + "}}}}";
}

Edit Quantized(const std::string& json) { return Set("quantization_config", json); }

Edit Reshape(const std::string& name, const Shape& shape, ElementType dtype = DType::kFp32) {
  return [=](RandomCheckpoint& checkpoint) {
    checkpoint.tensors[name] = {dtype, shape, std::vector<std::byte>(sizeof(int64_t))};
  };
}

Edit StoreByte(const std::string& name, int64_t index, int value) {
  return [=](RandomCheckpoint& checkpoint) {
    checkpoint.tensors.at(name).data[index] = static_cast<std::byte>(value);
  };
}

class QuantizedLoadTest : public LoadTest {
 protected:
  void ExpectRefusals(const std::string& quantization,
                      const std::vector<std::pair<Edit, std::string>>& cases) {
    const RandomCheckpoint valid(QuantizedLlama(quantization));
    for (const auto& [edit, message] : cases) {
      RandomCheckpoint checkpoint = valid;
      edit(checkpoint);
      ASSERT_EQ(checkpoint.Write(folder_), absl::OkStatus());
      EXPECT_THAT(Error(), testing::HasSubstr(message));
    }
  }
};

TEST_F(QuantizedLoadTest, OtherFormatsAreRefusedByName) {
  const std::string int4 = R"("num_bits": 4, "group_size": 128)";
  ExpectRefusals(
      kFp8Config,
      {{Quantized(R"({"quant_method": "awq"})"), "'quant_method' is 'awq', which is not supported"},
       {Quantized("{}"), "'quant_method' is missing"},
       {Quantized(R"({"quant_method": "fp8", "fmt": "e5m2"})"), "'fmt' is 'e5m2'"},
       {Quantized(R"({"quant_method": "fp8", "weight_block_size": [128]})"), "two positive"},
       {Quantized(R"({"quant_method": "fp8", "weight_block_size": [128, 0]})"), "0 columns"},
       {Quantized(R"({"quant_algo": "NVFP4"})"), "'quant_algo' is 'NVFP4'"},
       {Quantized(R"({"quant_algo": "MIXED_PRECISION", "quantized_layers":
                      {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}}})"),
        "'quant_algo' is 'W4A16_NVFP4'"},
       {Quantized(Compressed(int4, R"("format": "nvfp4-pack-quantized", )")), "is 'nvfp4-pack"},
       {Quantized(Compressed(int4, R"("sparsity_config": {"format": "sparse-24-bitmask"}, )")),
        "is 'sparse-24-bitmask'"},
       {Quantized(Compressed(int4, R"("transform_config": {"config_groups": {}}, )")),
        "'transform_config' asks for"},
       {Quantized(Compressed(R"("num_bits": 8)")), "weights of type int8"},
       {Quantized(Compressed(R"("type": "float", "num_bits": 4)")), "weights of type float4"},
       {Quantized(Compressed(int4 + R"(, "actorder": "group")")), "'actorder' reorders"},
       {Quantized(Compressed(int4 + R"(, "strategy": "tensor_group")")), "is 'tensor_group'"},
       {Quantized(Compressed(R"("type": "float", "symmetric": false)")), "'symmetric' may be"},
       {Reshape(kDown, {256, 256}, *ElementType::Named("F8_E5M2")), kDown + "' is F8_E5M2"}});
}

TEST_F(QuantizedLoadTest, BadFp8TensorsAreRefusedByName) {
  const std::string scale = kDown + "_scale_inv";
  ExpectRefusals(
      kFp8Config,
      {{Drop(scale), kDown + "_scale' is missing"},
       {Reshape(scale, {2, 1}), scale + "' has shape [2, 1], but config.json implies [2, 2]"},
       {Reshape(scale, {4}), scale + "' has shape [4]"},
       {Reshape(scale, {2, 2}, ElementType::Int32()), scale + "' is I32"},
       {Store(scale, 3, std::numeric_limits<float>::infinity()), "is not finite at index 3"},
       {StoreByte(kDown, 77, 0xFF), kDown + "' is not finite at index 77"},
       {Reshape(kDown, {128, 512}, ElementType::Fp8()), kDown + "' has shape [128, 512]"},
       {Reshape(kDown, {256, 256}), scale + "' is no part of the model"},
       {AddTensor(kDown + "_scale"), kDown + "_scale' is no part of the model"},
       {AddTensor(kDown + "_scale_2"), kDown + "_scale_2' is no part of the model"},
       {AddTensor("lm_head.input_scale"), "'lm_head.input_scale' is no part of the model"},
       {Drop("quantization_config"), "is F8_E4M3, but no quantization_config describes"}});
}

TEST_F(QuantizedLoadTest, BadPackedTensorsAreRefusedByName) {
  const std::string asymmetric = R"("num_bits": 4, "group_size": 128, "symmetric": false)";
  ExpectRefusals(
      kInt4Config,
      {{Drop(kDown + "_scale"), kDown + "_scale' is missing"},
       {Reshape(kDown + "_scale", {256, 4}),
        "has shape [256, 4], but config.json implies [256, 2]"},
       {Reshape(kDown + "_packed", {256, 64}, ElementType::Int32()), "has shape [256, 64]"},
       {Reshape(kDown + "_packed", {256, 32}), "_packed' is F32, not I32"},
       {StoreByte(kDown + "_shape", 8, 1), "says [256, 257], but config.json implies [256, 256]"},
       {AddTensor(kDown + "_g_idx"), kDown + "_g_idx' is no part of the model"},
       {AddTensor(kDown + "_zero_point"), kDown + "_zero_point' is no part of the model"},
       {AddTensor(kDown), kDown + "' is no part of the model"},
       {Quantized(Compressed(asymmetric)), "weight_zero_point' is missing"}});
}

TEST_F(QuantizedLoadTest, EachBlockGetsItsOwnScale) {
  Write(QuantizedLlama(kFp8Config), [](RandomCheckpoint& checkpoint) {
    checkpoint.tensors.at(kDown).data = {std::byte{0x38}};  // Ones.
    for (int i = 0; i < 4; ++i) Store(kDown + "_scale_inv", i, i + 1.0F)(checkpoint);
  });
  const Model model = Load();
  const Matrix& matrix = std::get<Project>(NetworkOf(model.program)->stages.end()[-2]).weight;
  for (const auto& [row, sum] : {std::pair{0, 384}, {127, 384}, {128, 896}, {255, 896}}) {
    std::vector<float> weights(256);
    ReadRows(matrix, row, 1, DType::kFp32, std::as_writable_bytes(std::span(weights)));
    EXPECT_EQ(std::accumulate(weights.begin(), weights.end(), 0.0F), sum);
  }
}

TEST_F(QuantizedLoadTest, EachMatrixOfAStackGetsItsOwnScales) {
  Write(QuantizedLlama(kFp8Config), [](RandomCheckpoint& checkpoint) {
    checkpoint.tensors["stack"] = {ElementType::Fp8(), {2, 130, 8}, {std::byte{0x38}}};
    checkpoint.tensors["stack_scale_inv"] = {DType::kFp32, {2, 2, 1}, std::vector<std::byte>(16)};
    for (int i = 0; i < 4; ++i) Store("stack_scale_inv", i, i + 1.0F)(checkpoint);
  });
  Checkpoint checkpoint = Checkpoint::Open(folder_).value();
  const std::vector<Linear> stack = checkpoint.ReadStacked("stack", 2, 130, 8);
  ASSERT_EQ(checkpoint.status(), absl::OkStatus());
  std::vector<float> weights(16);
  ReadRows(stack[1].weight, 127, 2, DType::kFp32, std::as_writable_bytes(std::span(weights)));
  EXPECT_EQ(weights.front(), 3);
  EXPECT_EQ(weights.back(), 4);
}

TEST_F(QuantizedLoadTest, TheFingerprintCoversCodesAndScalesButNotThoseOfActivations) {
  const auto fingerprint = [&](const Edit& edit) {
    Write(QuantizedLlama(kFp8Config), edit);
    return Load().fingerprint;
  };
  const std::string plain = fingerprint(nullptr);
  EXPECT_NE(fingerprint(StoreByte(kDown, 5, 1)), plain);
  EXPECT_NE(fingerprint(Store(kDown + "_scale_inv", 1, 9)), plain);
  EXPECT_NE(fingerprint(Quantized(R"({"quant_method": "fp8", "weight_block_size": [128, 136]})")),
            plain);
  EXPECT_EQ(fingerprint(AddTensor("model.layers.1.mlp.down_proj.input_scale")), plain);
  EXPECT_EQ(fingerprint(AddTensor("model.layers.1.self_attn.k_proj.k_scale")), plain);
}

TEST_F(QuantizedLoadTest, RunsInTheDtypeOfItsConfig) {
  Write(QuantizedLlama(kInt4Config));
  EXPECT_EQ(Load().dtype, DType::kBf16);
  Write(QuantizedLlama(kInt4Config), Set("torch_dtype", R"("float16")"));
  EXPECT_EQ(Load().dtype, DType::kFp16);
}

TEST_F(QuantizedLoadTest, ModelOptMayHaveItsSettingsInAFileOfTheirOwn) {
  Write(QuantizedLlama(kFp8Config), Drop("quantization_config"));
  const auto write = [&](const std::string& algorithm) {
    std::ofstream(folder_ / "hf_quant_config.json")
        << R"({"quantization": {"quant_algo": ")" << algorithm << R"("}})";
  };
  write("FP8_PB_WO");
  EXPECT_EQ(Error(), "");
  write("NVFP4");
  EXPECT_THAT(Error(), testing::HasSubstr("hf_quant_config.json: 'quant_algo' is 'NVFP4'"));
}

}  // namespace
}  // namespace rondo::test
