#include "library_product.h"

#if __has_include(<cublasLt.h>)

#include <cublasLt.h>

#include <array>

#include "../plumbing/shared_library.h"
#include "gpu.h"

// Calls a function of the loaded library, with the type that its header declares.
#define CUBLAS(function, ...) call(library_.find<decltype(function)>(#function), __VA_ARGS__)

namespace cuda_backend {
namespace {

class Product {
 public:
  Product() : library_({kName, std::string(CUDA_LIBRARY_DIR "/") + kName}) {}
  Product(const Product&) = delete;
  Product& operator=(const Product&) = delete;

  ~Product() {
    if (preference_ != nullptr) CUBLAS(cublasLtMatmulPreferenceDestroy, preference_);
    if (result_ != nullptr) CUBLAS(cublasLtMatrixLayoutDestroy, result_);
    if (operand_ != nullptr) CUBLAS(cublasLtMatrixLayoutDestroy, operand_);
    if (operation_ != nullptr) CUBLAS(cublasLtMatmulDescDestroy, operation_);
    if (handle_ != nullptr) CUBLAS(cublasLtDestroy, handle_);
  }

  size_t version() const {
    auto* function = library_.find<decltype(cublasLtGetVersion)>("cublasLtGetVersion");
    return function != nullptr ? function() : 0;
  }

  bool plan(MmaInput type, int size) {
    constexpr std::array kOperandTypes{CUDA_R_16BF, CUDA_R_16F, CUDA_R_8F_E4M3, CUDA_R_8I};
    constexpr std::array kResultTypes{CUDA_R_16BF, CUDA_R_16F, CUDA_R_16BF, CUDA_R_32I};
    const auto index = static_cast<size_t>(type);
    const cublasOperation_t transposed = CUBLAS_OP_T;
    const int8_t fast_accumulation = type == MmaInput::E4m3 ? 1 : 0;
    integer_ = type == MmaInput::Int8;
    workspace_ = allocate_device_memory(kWorkspaceBytes);
    int found = 0;
    return CUBLAS(cublasLtCreate, &handle_) &&
           CUBLAS(cublasLtMatmulDescCreate, &operation_, integer_ ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                  integer_ ? CUDA_R_32I : CUDA_R_32F) &&
           CUBLAS(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                  sizeof transposed) &&
           CUBLAS(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                  &fast_accumulation, sizeof fast_accumulation) &&
           CUBLAS(cublasLtMatrixLayoutCreate, &operand_, kOperandTypes.at(index), size, size, size) &&
           CUBLAS(cublasLtMatrixLayoutCreate, &result_, kResultTypes.at(index), size, size, size) &&
           CUBLAS(cublasLtMatmulPreferenceCreate, &preference_) &&
           CUBLAS(cublasLtMatmulPreferenceSetAttribute, preference_, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                  &kWorkspaceBytes, sizeof kWorkspaceBytes) &&
           CUBLAS(cublasLtMatmulAlgoGetHeuristic, handle_, operation_, operand_, operand_, result_, result_,
                  preference_, 1, &choice_, &found) &&
           found > 0;
  }

  void run(const void* a, const void* b, void* c) const {
    const int32_t integer_one = 1;
    const float one = 1;
    const int32_t zero = 0;  // in either type
    const void* alpha = integer_ ? static_cast<const void*>(&integer_one) : &one;
    if (!CUBLAS(cublasLtMatmul, handle_, operation_, alpha, a, operand_, b, operand_, &zero, c, result_, c,
                result_, &choice_.algo, workspace_.get(), kWorkspaceBytes, nullptr)) {
      throw std::runtime_error("cuBLASLt failed to run the product that it planned");
    }
  }

 private:
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;
  static inline const std::string kName = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);

  template <class Function, class... Args>
  static bool call(Function* function, Args... args) {
    return function != nullptr && function(args...) == CUBLAS_STATUS_SUCCESS;
  }

  plumbing::SharedLibrary library_;
  DeviceMemory workspace_;
  cublasLtHandle_t handle_ = nullptr;
  cublasLtMatmulDesc_t operation_ = nullptr;
  cublasLtMatrixLayout_t operand_ = nullptr;
  cublasLtMatrixLayout_t result_ = nullptr;
  cublasLtMatmulPreference_t preference_ = nullptr;
  cublasLtMatmulHeuristicResult_t choice_{};
  bool integer_ = false;
};

}  // namespace

std::function<void()> library_product(MmaInput type, int size, const void* a, const void* b, void* c) {
  const auto product = std::make_shared<Product>();
  if (!product->plan(type, size)) return {};
  return [=] { product->run(a, b, c); };
}

size_t library_version() { return Product().version(); }

}  // namespace cuda_backend

#else

std::function<void()> cuda_backend::library_product(MmaInput, int, const void*, const void*, void*) {
  return {};
}

size_t cuda_backend::library_version() { return 0; }

#endif
