// Random codes at the speed of memory.
#pragma once

#include <vector>

#include "cases/generate/random.h"
#include "reference/formats/format.h"

namespace moecheck {

enum class Distribution : uint8_t {
  Heavy,     // a bell with heavy tails, and a few values far below the rest
  Normal,    // as upstream tests draw them
  Shifted,   // heavy, around half a deviation
  Constant,  // the deviation itself
  Paired,    // heavy; the second half of each word repeats the first
  Opposed,   // the same with the other sign, but for a rare pair of small values
};

// A few thousand 8-byte words of codes from one distribution. A row is a random sequence of them, so its cost
// does not depend on the format or on the distribution. Symmetric distributions have a mean of exactly 0.
class Palette {
 public:
  static constexpr int64_t kGroupBytes = 32;  // what one draw makes

  // `deviation` is in units of the codes. Magnitudes are at least `least`.
  Palette(const Format& format, Distribution distribution, float deviation, float least, Random random);

  // Bytes [first, first + count) of the row that `row` stands for.
  void fill(Random row, int64_t first, int64_t count, std::byte* out) const;

 private:
  std::vector<uint64_t> words_;
};

}  // namespace moecheck
