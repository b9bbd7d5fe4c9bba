#include "kernels/hopper_gemm.cuh"

namespace cuda_backend {

void launch_hopper_widened(const GroupedGemm& args, const Stream& stream) {
  launch_hopper<WeightCode::Byte, WeightCode::Mxfp4, WeightCode::Nvfp4, WeightCode::Int4>(args, stream);
}

}  // namespace cuda_backend
