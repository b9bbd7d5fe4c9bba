#include "confirm/functions.h"

#include <fmt/core.h>

#include <array>
#include <bit>
#include <cmath>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>

#include "reference/formats/vectorized.h"
#include "reference/functions/nvidia_functions.h"

namespace moecheck::confirm {
namespace {

template <float (*Model)(float)>
float unary(float x, float /*y*/) {
  return Model(x);
}

constexpr auto kFunctionModels = std::to_array<FunctionModel>({
    {"rcp.approx.ftz.f32", Function::Rcp, unary<nvidia::rcp>, nvidia::rcp},
    {"rsqrt.approx.ftz.f32", Function::Rsqrt, unary<nvidia::rsqrt>, nvidia::rsqrt},
    {"ex2.approx.ftz.f32", Function::Ex2, unary<nvidia::ex2>, nvidia::ex2},
    {"tanh.approx.f32", Function::Tanh, unary<nvidia::tanh>, nvidia::tanh},
    {"tanh.approx.f16", Function::TanhF16, unary<nvidia::tanh_f16>, nullptr, &kFp16},
    {"tanh.approx.bf16", Function::TanhBf16, unary<nvidia::tanh_bf16>, nullptr, &kBf16, 90},
    {"ex2.approx.f16", Function::Ex2F16, unary<nvidia::ex2_f16>, nullptr, &kFp16},
    {"ex2.approx.ftz.bf16", Function::Ex2Bf16, unary<nvidia::ex2_bf16>, nullptr, &kBf16, 90},
    {"ex2.approx.f32", Function::Ex2Subnormal, unary<nvidia::ex2_subnormal>},
    {"__expf", Function::FastExp, unary<nvidia::fast_exp>},
    {"expf", Function::Expf, unary<nvidia::exp>},
    {"tanhf", Function::Tanhf, unary<nvidia::tanhf>},
    {"erff", Function::Erff, unary<nvidia::erff>},
    {"div.approx.f32", Function::DivideApprox, nvidia::divide_approx},
    {"div.full.f32", Function::DivideFull, nvidia::divide_full},
});

struct Inputs {
  std::vector<uint32_t> x = std::vector<uint32_t>(kBlockSize);
  std::vector<uint32_t> y = std::vector<uint32_t>(kBlockSize);
};

Inputs whole_block(uint32_t block) {
  Inputs inputs;
  std::iota(inputs.x.begin(), inputs.x.end(), block * kBlockSize);
  return inputs;
}

// The first block pairs round numbers, with the zeros and infinities. The others are random bits, half of
// them moved to between 2^-8 and 2^8, where the functions are not flat.
Inputs sample_block(uint32_t block) {
  Inputs inputs;
  std::mt19937 random(block);
  const auto draw = [&](bool moderate) -> uint32_t {
    const uint32_t bits = random();
    return moderate ? (bits & 0x87FFFFFF) + std::bit_cast<uint32_t>(0x1p-8F) : bits;
  };
  constexpr std::array<uint32_t, 8> kRoundDivisors{0,          0x80000000, 1,          0x00800000,
                                                   0x3F800000, 0x7F000000, 0x7F800000, 0x7FC00000};
  for (uint32_t i = 0; i < kBlockSize; ++i) {
    inputs.x[i] = block == 0 ? i / kRoundDivisors.size() << 19 : draw(i % 2 == 0);
    inputs.y[i] = block == 0 ? kRoundDivisors[i % kRoundDivisors.size()] : draw(i % 4 < 2);
  }
  return inputs;
}

MOECHECK_VECTORIZED
void fill_block(uint32_t block, float* values) {
#pragma omp simd
  for (uint32_t i = 0; i < kBlockSize; ++i) values[i] = bits_float(block * kBlockSize + i);
}

MOECHECK_VECTORIZED
uint64_t checksum_of(const float* values) {
  uint64_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (uint32_t i = 0; i < kBlockSize; ++i) sum += checksum_term(i, float_bits(values[i]));
  return sum;
}

class FunctionComparison {
 public:
  FunctionComparison(Device& device, const FunctionModel& model) : device_(device), model_(model) {}

  // Only a block whose checksums differ is fetched from the device.
  Tally by_checksums(uint32_t stride) {
    std::vector<uint32_t> blocks;
    for (uint32_t block = 0; block < kBlockSize; block += stride) blocks.push_back(block);
    const std::vector<uint64_t> checksums = device_.checksums(model_.function, blocks);
    return sum_over(std::ssize(blocks), [&](int64_t i) {
      thread_local std::vector<float> expected(kBlockSize);
      fill_block(blocks[i], expected.data());
      model_.vectorized(expected);
      if (checksum_of(expected.data()) == checksums[i]) return Tally{kBlockSize};
      Tally tally = compare(whole_block(blocks[i]), expected);
      if (tally.differing == 0) throw std::runtime_error("the device gave two answers for the same inputs");
      return tally;
    });
  }

  Tally by_values(int64_t blocks, Inputs (*make_block)(uint32_t)) {
    return sum_over(blocks, [&](int64_t block) {
      const Inputs inputs = make_block(block);
      std::vector<float> expected(kBlockSize);
      for (uint32_t i = 0; i < kBlockSize; ++i)
        expected[i] = model_.scalar(value(inputs.x[i]), value(inputs.y[i]));
      return compare(inputs, expected);
    });
  }

 private:
  float value(uint32_t bits) const {
    return model_.format == &kF32 ? std::bit_cast<float>(bits) : decode(*model_.format, bits);
  }

  std::string show(uint32_t bits) const {
    return fmt::format("0x{:0{}x} ({})", bits, model_.format->bits / 4, value(bits));
  }

  Tally compare(const Inputs& inputs, const std::vector<float>& expected) {
    std::unique_lock lock(device_mutex_);
    const std::vector<uint32_t> outputs = device_.evaluate(model_.function, inputs.x, inputs.y);
    lock.unlock();
    const bool binary = model_.function == Function::DivideApprox || model_.function == Function::DivideFull;
    Tally tally{kBlockSize};
    for (uint32_t i = 0; i < kBlockSize; ++i) {
      const float output = value(outputs[i]);
      if (float_bits(output) == float_bits(expected[i]) || (std::isnan(output) && std::isnan(expected[i])))
        continue;
      if (tally.differing++ > 0) continue;
      tally.first_difference = fmt::format("x = {}{}: device {}, model {}", show(inputs.x[i]),
                                           binary ? ", y = " + show(inputs.y[i]) : "", show(outputs[i]),
                                           show(encode(*model_.format, expected[i])));
    }
    return tally;
  }

  Device& device_;
  const FunctionModel& model_;
  std::mutex device_mutex_;
};

}  // namespace

std::span<const FunctionModel> function_models() { return kFunctionModels; }

Finding compare_function(Device& device, const FunctionModel& model, const Effort& effort) {
  const std::string subject(model.name);
  if (device.capability() < model.lowest_capability) {
    return {subject, {}, fmt::format("needs sm_{} or later", model.lowest_capability)};
  }
  FunctionComparison comparison(device, model);
  if (model.vectorized != nullptr) return {subject, comparison.by_checksums(effort.block_stride)};
  if (model.format->bits == 16) return {subject, comparison.by_values(1, whole_block)};
  return {subject, comparison.by_values(effort.sample_blocks, sample_block)};
}

}  // namespace moecheck::confirm
