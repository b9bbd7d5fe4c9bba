#include "cases/generate/palette.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "reference/formats/codec.h"

namespace moecheck {
namespace {

constexpr int kIndexBits = 12;
constexpr int64_t kWords = int64_t{1} << kIndexBits;

float draw_heavy(Random values, Random depths, int64_t index) {
  // One in 32 is up to 2^15 times smaller, which reaches the subnormal codes.
  const int64_t depth = depths.below(index, 512);
  return depth < 16 ? values.heavy(index) / static_cast<float>(1 << depth) : values.heavy(index);
}

// Values of deviation 1, `per_word` to a word.
std::vector<float> draw_values(Distribution distribution, int64_t per_word, Random random) {
  std::vector<float> values(kWords * per_word, 1.0F);
  if (distribution == Distribution::Constant) return values;
  const Random depths = random.of("depth");
  const Random survivors = random.of("survivor");
  const int64_t half = std::ssize(values) / 2;
  const bool pairs = distribution == Distribution::Paired || distribution == Distribution::Opposed;
  for (int64_t i = 0; i < half; ++i) {
    values[i] = distribution == Distribution::Normal ? random.normal(i) : draw_heavy(random, depths, i);
    if (pairs && i % per_word >= per_word / 2) {
      float& twin = values[i - per_word / 2];
      const bool survives = distribution == Distribution::Opposed && survivors.one_in(i, 32);
      if (survives) twin /= 4;
      values[i] = distribution == Distribution::Paired || survives ? twin : -twin;
    }
  }
  for (int64_t i = 0; i < half; ++i) values[half + i] = -values[i];
  if (distribution == Distribution::Shifted) {
    for (float& value : values) value += 0.5F;
  }
  return values;
}

}  // namespace

Palette::Palette(const Format& format, Distribution distribution, float deviation, float least, Random random)
    : words_(kWords) {
  std::vector<float> values = draw_values(distribution, 64 / format.bits, random);
  const bool offset = format.kind == FormatKind::Unsigned;
  const float largest = offset ? 8 : max_value(format);
  for (float& value : values) {
    value = std::copysign(std::clamp(std::fabs(value) * deviation, least, largest), value);
    if (offset) value += 8;
  }
  encode_run(format, values, reinterpret_cast<std::byte*>(words_.data()), Overflow::Saturate);
}

void Palette::fill(Random row, int64_t first, int64_t count, std::byte* out) const {
  const uint64_t* words = words_.data();
  const auto write_group = [&](int64_t group, std::byte* to) {
    const uint64_t draw = row.bits(group);
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) std::memcpy(to + 8 * i, words + (draw >> (i * kIndexBits)) % kWords, 8);
  };
  const int64_t end = first + count;
  for (int64_t at = first; at < end;) {
    const int64_t skipped = at % kGroupBytes;
    const int64_t taken = std::min(kGroupBytes - skipped, end - at);
    if (taken == kGroupBytes) {
      write_group(at / kGroupBytes, out + (at - first));
    } else {
      std::array<std::byte, kGroupBytes> group;
      write_group(at / kGroupBytes, group.data());
      std::copy_n(group.begin() + skipped, taken, out + (at - first));
    }
    at += taken;
  }
}

}  // namespace moecheck
