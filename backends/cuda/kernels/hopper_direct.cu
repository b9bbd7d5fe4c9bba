#include "kernels/hopper_gemm.cuh"

namespace cuda_backend {

void launch_hopper_direct(const GroupedGemm& args, const Stream& stream) {
  launch_hopper<WeightCode::Wide, WeightCode::E4m3, WeightCode::Int8>(args, stream);
}

}  // namespace cuda_backend
