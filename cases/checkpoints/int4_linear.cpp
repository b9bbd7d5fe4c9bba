#include "cases/checkpoints/int4_linear.h"

#include <algorithm>
#include <array>

#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr int64_t kNibblesPerWord = 8;
constexpr int kSymmetricZero = 8;
constexpr int kLargestNibble = 15;

// The nibbles of an int32 matrix. Each word holds eight neighbours along one axis, lowest nibble first.
class Nibbles {
 public:
  explicit Nibbles(const StoredTensor& stored)
      : tensor_(stored.read()), words_(tensor_.values<int32_t>()), width_(tensor_.dim(1)) {}

  int down(int64_t row, int64_t col) const {
    return nibble(row / kNibblesPerWord, col, row % kNibblesPerWord);
  }
  int across(int64_t row, int64_t col) const {
    return nibble(row, col / kNibblesPerWord, col % kNibblesPerWord);
  }
  // AWQ puts a word's even neighbours first, and then the odd ones.
  int across_awq(int64_t row, int64_t col) const {
    constexpr std::array<int, kNibblesPerWord> kPlace{0, 4, 1, 5, 2, 6, 3, 7};
    return nibble(row, col / kNibblesPerWord, kPlace[col % kNibblesPerWord]);
  }

 private:
  int nibble(int64_t row, int64_t col, int64_t place) const {
    return static_cast<int>((static_cast<uint32_t>(words_[row * width_ + col]) >> (4 * place)) &
                            kLargestNibble);
  }

  Tensor tensor_;
  std::span<const int32_t> words_;
  int64_t width_;
};

const StoredTensor& int32_tensor(WeightFiles& files, const std::string& name, const Shape& shape) {
  const StoredTensor& tensor = files.get(name, shape);
  if (tensor.stored_dtype != "I32")
    refuse("the tensor '{}' is {}, but must be I32", printable(name), to_string(tensor));
  return tensor;
}

// uint8 [rows, groups]
Tensor read_zero_points(WeightFiles& files, const std::string& name, Int4Producer producer, int64_t rows,
                        int64_t groups) {
  const bool by_output = producer == Int4Producer::CompressedTensors;
  const int64_t words = rows / kNibblesPerWord;
  const Nibbles stored(int32_tensor(files, name, by_output ? Shape{words, groups} : Shape{groups, words}));
  Tensor zeros = Tensor::uninitialized(DType::U8, {rows, groups});
  const std::span<uint8_t> values = zeros.mutable_values<uint8_t>();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      int zero = 0;
      switch (producer) {
        case Int4Producer::CompressedTensors:
          zero = stored.down(row, group);
          break;
        case Int4Producer::Awq:
          zero = stored.across_awq(group, row);
          break;
        case Int4Producer::Gptq:
          zero = stored.across(group, row) + 1;
          break;
        case Int4Producer::GptqV2:
          zero = stored.across(group, row);
          break;
      }
      if (zero > kLargestNibble)
        refuse("'{}' holds 15, which GPTQ's kernels read as a zero point of either 0 or 16", printable(name));
      values[row * groups + group] = static_cast<uint8_t>(zero);
    }
  }
  return zeros;
}

// GPTQ stores each column's group even where the groups are consecutive.
void check_group_order(WeightFiles& files, const std::string& name, int64_t cols, int64_t group_size) {
  if (!files.has(name)) return;
  const Tensor stored = int32_tensor(files, name, {cols}).read();
  const std::span<const int32_t> groups = stored.values<int32_t>();
  for (int64_t col = 0; col < cols; ++col) {
    if (groups[col] != col / group_size)
      refuse("'{}' reorders the groups, as desc_act does, which is not supported", printable(name));
  }
}

}  // namespace

Linear find_int4_linear(WeightFiles& files, const std::string& module, int64_t rows, int64_t cols,
                        const LinearFormat& format, const Format& dtype) {
  const int64_t group_size = find_scheme(format.scheme, {.group_size = format.group_size}).weights.block_cols;
  if (cols % group_size != 0 || cols % kNibblesPerWord != 0 || rows % kNibblesPerWord != 0) {
    refuse("'{}' is [{},{}], which is not whole words of {} INT4 codes and whole groups of {}",
           printable(module), rows, cols, kNibblesPerWord, group_size);
  }
  const int64_t groups = cols / group_size;
  const bool by_output = format.producer == Int4Producer::CompressedTensors;
  Shape words{cols / kNibblesPerWord, rows};
  if (by_output) words = {rows, cols / kNibblesPerWord};
  if (format.producer == Int4Producer::Awq) words = {cols, rows / kNibblesPerWord};

  Linear linear{module, "int4_a16", rows, cols,
                int32_tensor(files, module + (by_output ? ".weight_packed" : ".qweight"), words)};
  linear.producer = format.producer;
  linear.options = {.dtype = &dtype, .group_size = group_size};
  const std::string scale = module + (by_output ? ".weight_scale" : ".scales");
  linear.scale = files.get(scale, by_output ? Shape{rows, groups} : Shape{groups, rows});
  if (linear.scale->type.dtype != dtype.storage) {
    refuse(
        "the tensor '{}' is {}, but int4_a16 has its scales in the layer's dtype, {}, which would round "
        "them; give config.json the scales' 'dtype'",
        printable(scale), linear.scale->stored_dtype, dtype.name);
  }
  check_group_order(files, module + (by_output ? ".weight_g_idx" : ".g_idx"), cols, group_size);

  const std::string zero_name = module + (by_output ? ".weight_zero_point" : ".qzeros");
  if (!format.zero_points && !files.has(zero_name)) return linear;
  const Tensor zeros = read_zero_points(files, zero_name, format.producer, rows, groups);
  if (format.zero_points) {
    linear.zero_points = zeros;
  } else if (std::ranges::count(zeros.values<uint8_t>(), kSymmetricZero) != zeros.size()) {
    refuse("its quantization is symmetric, but '{}' has zero points other than {}", printable(zero_name),
           kSymmetricZero);
  }
  return linear;
}

Tensor read_int4_codes(const Linear& linear) {
  const Shape shape{linear.rows, linear.cols / 2};
  if (linear.producer == Int4Producer::CompressedTensors)
    return linear.codes.bytes.reinterpreted(DType::U8, shape);
  const Nibbles stored(linear.codes);
  const auto code = [&](int64_t row, int64_t col) {
    return linear.producer == Int4Producer::Awq ? stored.across_awq(col, row) : stored.down(col, row);
  };
  Tensor codes = Tensor::uninitialized(DType::U8, shape);
  const std::span<uint8_t> pairs = codes.mutable_values<uint8_t>();
  for (int64_t row = 0; row < linear.rows; ++row) {
    for (int64_t col = 0; col < linear.cols; col += 2)
      pairs[(row * linear.cols + col) / 2] = static_cast<uint8_t>(code(row, col) | (code(row, col + 1) << 4));
  }
  return codes;
}

Tensor read_int4_scale(const Linear& linear) {
  const Tensor stored = linear.scale->read();
  return linear.producer == Int4Producer::CompressedTensors ? stored : transpose_16_bits(stored);
}

}  // namespace moecheck
