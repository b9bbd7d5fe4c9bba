// What the comparison asks of a GPU. nvcc reads this file too, so it keeps to C++17.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace moecheck::confirm {

enum class Function : uint8_t {
  Rcp,
  Rsqrt,
  Ex2,
  Tanh,
  TanhF16,
  TanhBf16,
  Ex2F16,
  Ex2Bf16,
  Ex2Subnormal,
  FastExp,
  Expf,
  Tanhf,
  Erff,
  DivideApprox,
  DivideFull
};

enum class Instruction : uint8_t {
  MmaBf16,
  MmaFp16,
  MmaBf16K8,
  MmaFp16K8,
  MmaE4m3,
  MmaE5m2,
  MmaInt8,
  MmaInt8Saturating,
  WgmmaBf16,
  WgmmaFp16,
  WgmmaE4m3,
  WgmmaE5m2,
  WgmmaInt8
};

// Block n holds the inputs whose upper 16 bits are n.
inline constexpr uint32_t kBlockSize = 1 << 16;

#ifdef __CUDACC__
__host__ __device__
#endif
    // A block's checksum is the sum of these, modulo 2^64. Every NaN counts alike. The weights are odd, so
    // one wrong output always shows, and scattered, so that several are unlikely to cancel.
    inline uint64_t checksum_term(uint32_t place, uint32_t output) {
  const uint32_t scattered = place * 0x9E3779B1U;
  const uint32_t bits = (output & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFFFFF : output;
  return uint64_t{(scattered ^ scattered >> 15) | 1} * bits;
}

// The operands of sums[m][n] += a[m] . b[n]. A row holds the codes of one instruction, lowest k first. The
// k8 forms read only its first half.
struct Tile {
  static constexpr int kRows = 64;
  static constexpr int kColumns = 8;
  static constexpr int kWords = 8;

  uint32_t a[kRows][kWords];
  uint32_t b[kColumns][kWords];
  uint32_t sums[kRows][kColumns];  // the bits of a float or an int32
};

// A GPU. Its functions throw std::runtime_error if the device fails. One thread at a time may call them.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual int capability() const = 0;  // 90 for sm_90

  // Inputs and outputs are bits. Only the divisions read `y`, which is as long as `x`.
  virtual std::vector<uint32_t> evaluate(Function function, const std::vector<uint32_t>& x,
                                         const std::vector<uint32_t>& y) = 0;
  virtual std::vector<uint64_t> checksums(Function function, const std::vector<uint32_t>& blocks) = 0;
  // Issues the instruction once on each tile, and returns the tiles with their new sums.
  virtual std::vector<Tile> multiply(Instruction instruction, const std::vector<Tile>& tiles) = 0;
};

}  // namespace moecheck::confirm
