#include "kernels/one_token.cuh"

namespace cuda_backend {

void launch(const OneTokenGemm& args, const Stream& stream) {
  const WeightCode code = args.weights.code;
  if (code == WeightCode::Wide) launch_one_token<WeightCode::Wide>(args, stream);
  if (code == WeightCode::E4m3) launch_one_token<WeightCode::E4m3>(args, stream);
  if (code == WeightCode::Mxfp4) launch_one_token<WeightCode::Mxfp4>(args, stream);
  if (code == WeightCode::Int4) launch_one_token<WeightCode::Int4>(args, stream);
}

}  // namespace cuda_backend
