#include "server/backend/cuda/gemm.h"

#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace rondo::cuda {
namespace {

// With `same_bits`, each weight's algorithm is chosen for so many rows, as a compromise between
// decode and prefill.
constexpr int kSameBitsRows = 256;

absl::Status CheckBlas(cublasStatus_t status, std::string_view action) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("cannot ", action, ": ", cublasLtGetStatusString(status)));
}

cudaDataType TypeOf(DType dtype) {
  if (dtype == DType::kFp32) return CUDA_R_32F;
  return dtype == DType::kBf16 ? CUDA_R_16BF : CUDA_R_16F;
}

// cuBLASLt is column-major, so to it a row is a column, and the weight is already transposed.
struct Descriptors {
  absl::Status Fill(const Product& product) {
    const auto& [weight_data, bias, in_rows, in_columns, out_rows, out_columns, scale] = product;
    absl::Status status;
    const auto check = [&](cublasStatus_t result) {
      status.Update(CheckBlas(result, "describe a product"));
    };
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
      check(cublasLtMatmulDescSetAttribute(&operation, attribute, static_cast<const void*>(&value),
                                           sizeof(value)));
    };
    check(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (bias != nullptr) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    }
    check(cublasLtMatrixLayoutInit(&weight, TypeOf(in_rows.dtype), in_columns.count,
                                   out_columns.count, in_columns.count));
    check(cublasLtMatrixLayoutInit(&in, TypeOf(in_rows.dtype), in_columns.count, in_rows.count,
                                   in_rows.stride));
    check(cublasLtMatrixLayoutInit(&out, TypeOf(out_rows.dtype), out_columns.count, in_rows.count,
                                   out_rows.stride));
    return status;
  }

  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t weight;
  cublasLtMatrixLayoutOpaque_t in;
  cublasLtMatrixLayoutOpaque_t out;
};

}  // namespace

absl::Status Gemm::Allocate() {
  cublasLtHandle_t library = nullptr;
  ABSL_RETURN_IF_ERROR(CheckBlas(cublasLtCreate(&library), "start cuBLASLt"));
  library_.reset(library);
  ABSL_ASSIGN_OR_RETURN(workspace_, AllocateDevice<std::byte>(kWorkspaceBytes, "cuBLASLt"));
  return absl::OkStatus();
}

absl::Status Gemm::Enqueue(const Product& product, Queue queue, const ProductFusion& fusion) {
  if (!CanFuse(product)) return EnqueueByLibrary(product, queue);
  return Check(LaunchDecodeProduct(product, fusion, gpu_, queue), "multiply matrices");
}

absl::Status Gemm::EnqueuePrefill(const Product& product, Queue queue, const WideFusion& fusion) {
  if (!HasWideProduct(product.in.dtype, product.in_columns, product.out_columns, gpu_) ||
      product.out.dtype != product.in.dtype || product.scale != 1) {
    return EnqueueByLibrary(product, queue);
  }
  const WideTiling tiling = ChooseTiling(product, fusion.epilogue, gpu_);
  return Check(LaunchWideProduct(product, fusion, tiling, gpu_, queue), "multiply matrices");
}

absl::Status Gemm::EnqueueByLibrary(const Product& product, Queue queue) {
  constexpr float kZero = 0;
  ABSL_ASSIGN_OR_RETURN(const cublasLtMatmulAlgo_t* algorithm, Choose(product));
  Descriptors descriptors = {};
  ABSL_RETURN_IF_ERROR(descriptors.Fill(product));
  std::byte* out = product.out.At(0, product.out_columns.first);
  return CheckBlas(
      cublasLtMatmul(library_.get(), &descriptors.operation, &product.scale, product.weight,
                     &descriptors.weight, product.in.At(0, product.in_columns.first),
                     &descriptors.in, &kZero, out, &descriptors.out, out, &descriptors.out,
                     algorithm, workspace_.get(), kWorkspaceBytes, queue.stream),
      "multiply matrices");
}

// By the library's heuristic and not by timing, so that a batch has the same bits in every process.
absl::StatusOr<const cublasLtMatmulAlgo_t*> Gemm::Choose(Product product) {
  if (same_bits_) product.in.count = kSameBitsRows;
  const Key key = {product.in.count,  product.in_columns.count, product.out_columns.count,
                   product.in.stride, product.out.stride,       product.in.dtype,
                   product.out.dtype, product.bias != nullptr};
  if (const auto found = algorithms_.find(key); found != algorithms_.end()) return &found->second;

  constexpr std::string_view kAction = "choose an algorithm for a product";
  cublasLtMatmulPreferenceOpaque_t preference = {};
  absl::Status status = CheckBlas(cublasLtMatmulPreferenceInit(&preference), kAction);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    status.Update(CheckBlas(
        cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
        kAction));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // The other schemes would round partial sums to the output's dtype.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{same_bits_ ? CUBLASLT_REDUCTION_SCHEME_NONE
                             : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(operand, uint32_t{16});
  }
  Descriptors descriptors = {};
  status.Update(descriptors.Fill(product));
  ABSL_RETURN_IF_ERROR(status);

  cublasLtMatmulHeuristicResult_t best = {};
  int found = 0;
  ABSL_RETURN_IF_ERROR(CheckBlas(
      cublasLtMatmulAlgoGetHeuristic(library_.get(), &descriptors.operation, &descriptors.weight,
                                     &descriptors.in, &descriptors.out, &descriptors.out,
                                     &preference, 1, &best, &found),
      kAction));
  if (found == 0) return CheckBlas(CUBLAS_STATUS_NOT_SUPPORTED, kAction);
  return &algorithms_.emplace(key, best.algo).first->second;
}

}  // namespace rondo::cuda
