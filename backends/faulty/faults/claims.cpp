// Behaviour that is legal, until the kernel claims otherwise.
#include <array>

#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {
namespace {

std::vector<float> add_in_arrival_order(const Call& call, const Product& product) {
  if (product.half == Half::First) return plain_product(call, product);
  // Each call takes the next order.
  std::array<int64_t, kAtomicSplits> order{0, 1, 2, 3};
  for (uint64_t i = 0; i < call.surroundings.earlier_calls * 7 % 24; ++i)
    std::ranges::next_permutation(order);
  const int64_t cols = product.a.cols;
  std::vector<float> sum(product.a.rows * product.b.rows);
  for (const int64_t split : order) {
    std::vector<float> part =
        partial_product(call, product, split * cols / kAtomicSplits, (split + 1) * cols / kAtomicSplits);
    round_all(*call.scheme.dtype, part);
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += part[i];
    round_all(*call.scheme.dtype, sum);
  }
  add_bias(product, sum);
  return sum;
}

// Small batches split more, to fill the device.
void split_by_batch(Call& call) {
  const int64_t splits =
      1 << std::ranges::count_if(std::array{4, 16, 64}, [&](int64_t most) { return call.tokens <= most; });
  call.profile.gemm1.splits = call.profile.gemm2.splits = splits;
}

}  // namespace

std::vector<Fault> claim_faults() {
  return {
      // https://github.com/vllm-project/vllm/issues/56887
      {.name = "atomic-16bit-order",
       .description = "16-bit partial sums are added in the order in which they arrive",
       .applies = [](const Call& c) { return c.is_layer() && c.layer.intermediate >= kAtomicSplits; },
       .multiply = add_in_arrival_order,
       .claim = Claim::Deterministic,
       .repeatable = false},
      // https://github.com/vllm-project/vllm/pull/46639
      {.name = "batch-dependent-split",
       .description = "where a sum is split depends on the batch size",
       .applies = [](const Call& c) { return c.multiplies(); },
       .configure = split_by_batch,
       .claim = Claim::BatchInvariant,
       .repeatable = false},
      // https://github.com/vllm-project/vllm/issues/15045
      {.name = "combine-sum-bf16",
       .description = "the sum over routes is rounded to 16 bits after every add",
       .applies = [](const Call& c) { return c.is_layer() && c.layer.top_k >= 3 && !c.layer.unsummed; },
       .configure = [](Call& c) { c.profile.combine = Combine::BySlot; },
       .claim = Claim::Fp32Sum},
  };
}

}  // namespace moecheck::faulty
