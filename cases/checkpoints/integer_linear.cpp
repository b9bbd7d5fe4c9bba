#include "cases/checkpoints/integer_linear.h"

#include <algorithm>
#include <array>

#include "reference/core/error.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

constexpr int kWordBits = 32;

// The unsigned fields of an int32 matrix. Each word holds neighbours along one axis, the lowest bits first.
class Fields {
 public:
  Fields(const StoredTensor& stored, int bits)
      : tensor_(stored.read()),
        words_(tensor_.values<int32_t>()),
        width_(tensor_.dim(1)),
        bits_(bits),
        per_word_(kWordBits / bits) {}

  int down(int64_t row, int64_t col) const { return field(row / per_word_, col, row % per_word_); }
  int across(int64_t row, int64_t col) const { return field(row, col / per_word_, col % per_word_); }
  // AWQ puts a word's even neighbours first, and then the odd ones.
  int across_awq(int64_t row, int64_t col) const {
    const int64_t place = col % per_word_;
    return field(row, col / per_word_, place / 2 + place % 2 * per_word_ / 2);
  }

 private:
  int field(int64_t row, int64_t col, int64_t place) const {
    return static_cast<int>((static_cast<uint32_t>(words_[row * width_ + col]) >> (bits_ * place)) &
                            ((1U << bits_) - 1));
  }

  Tensor tensor_;
  std::span<const int32_t> words_;
  int64_t width_;
  int bits_;
  int64_t per_word_;
};

// Whether the rows of its tensors are the linear's outputs.
bool stores_by_output(Packer packer) {
  return packer == Packer::CompressedTensors || packer == Packer::W4afp8;
}
int bits_of(const Linear& linear) { return linear.weights().element->bits; }
int middle_code(const Linear& linear) { return 1 << (bits_of(linear) - 1); }
int64_t groups_of(const Linear& linear) {
  return linear.weights().blocked() ? linear.cols / linear.weights().block_cols : 1;
}

const StoredTensor& tensor_of(WeightFiles& files, const std::string& name, std::string_view dtype,
                              const Shape& shape) {
  const StoredTensor& tensor = files.get(name, shape);
  if (tensor.stored_dtype != dtype)
    refuse("the tensor '{}' is {}, but must be {}", printable(name), to_string(tensor), dtype);
  return tensor;
}

// uint8 [rows, groups]
Tensor read_zero_points(WeightFiles& files, const std::string& name, const Linear& linear, Packer packer) {
  const int bits = bits_of(linear);
  const int64_t groups = groups_of(linear);
  const int64_t words = linear.rows * bits / kWordBits;
  const Fields stored(
      tensor_of(files, name, "I32", stores_by_output(packer) ? Shape{words, groups} : Shape{groups, words}),
      bits);
  Tensor zeros = Tensor::uninitialized(DType::U8, {linear.rows, groups});
  const std::span<uint8_t> values = zeros.mutable_values<uint8_t>();
  for (int64_t row = 0; row < linear.rows; ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      const int zero = stores_by_output(packer) ? stored.down(row, group)
                       : packer == Packer::Awq ? stored.across_awq(group, row)
                                               : stored.across(group, row) + (packer == Packer::Gptq ? 1 : 0);
      if (zero == 1 << bits) {
        refuse("'{}' holds {}, which GPTQ's kernels read as a zero point of either 0 or {}", printable(name),
               zero - 1, zero);
      }
      values[row * groups + group] = static_cast<uint8_t>(zero);
    }
  }
  return zeros;
}

// GPTQ stores each column's group even where the groups are consecutive.
void check_group_order(WeightFiles& files, const std::string& name, const Linear& linear) {
  if (!files.has(name)) return;
  const Tensor stored = tensor_of(files, name, "I32", {linear.cols}).read();
  const int64_t group_size = linear.cols / groups_of(linear);
  for (int64_t col = 0; col < linear.cols; ++col) {
    if (stored.values<int32_t>()[col] != col / group_size)
      refuse("'{}' reorders the groups, as desc_act does, which is not supported", printable(name));
  }
}

StoredTensor find_codes(WeightFiles& files, const Linear& linear, Packer packer) {
  const std::string& module = linear.module;
  const int64_t per_word = kWordBits / bits_of(linear);
  if (packer == Packer::W4afp8)
    return tensor_of(files, module + ".weight", "I8", {linear.rows, linear.cols / 2});
  if (packer == Packer::Awq)
    return tensor_of(files, module + ".qweight", "I32", {linear.cols, linear.rows / per_word});
  if (packer != Packer::CompressedTensors)
    return tensor_of(files, module + ".qweight", "I32", {linear.cols / per_word, linear.rows});
  // Its format int-quantized keeps a byte for each code.
  if (files.has(module + ".weight"))
    return tensor_of(files, module + ".weight", "I8", {linear.rows, linear.cols});
  return tensor_of(files, module + ".weight_packed", "I32", {linear.rows, linear.cols / per_word});
}

StoredTensor find_scale(WeightFiles& files, const Linear& linear, Packer packer, const Format& dtype) {
  const char* part = packer == Packer::W4afp8   ? ".weight_scale_inv"
                     : stores_by_output(packer) ? ".weight_scale"
                                                : ".scales";
  const std::string name = linear.module + part;
  const int64_t groups = groups_of(linear);
  const StoredTensor& scale =
      files.get(name, stores_by_output(packer) ? Shape{linear.rows, groups} : Shape{groups, linear.rows});
  // Both frameworks round W4AFP8's scales to the layer's dtype as they load them.
  const bool may_round = packer == Packer::W4afp8 || !linear.weights().blocked();
  if (may_round ? !is_float(scale) : scale.type.dtype != dtype.storage) {
    refuse(
        "the tensor '{}' is {}, but integers have their scales in the layer's dtype, {}, which would round "
        "them; give config.json the scales' 'dtype'",
        printable(name), scale.stored_dtype, dtype.name);
  }
  return scale;
}

// SGLang's W4AFP8 releases keep them under Mixtral's names for the projections.
std::optional<float> find_input_scale(WeightFiles& files, const std::string& module) {
  constexpr auto kOtherNames = std::to_array<std::pair<std::string_view, std::string_view>>(
      {{"gate_proj", "w1"}, {"up_proj", "w3"}, {"down_proj", "w2"}});
  std::optional<float> scale = read_scalar(module_source(files, module), "input_scale");
  for (const auto& [usual, other] : kOtherNames) {
    if (!scale && module.ends_with(usual))
      scale = read_scalar(module_source(files, module.substr(0, module.size() - usual.size()).append(other)),
                          "input_scale");
  }
  return scale;
}

// Unsigned, with the middle code for 0.
std::vector<uint8_t> unpacked_codes(const Linear& linear) {
  std::vector<uint8_t> codes(linear.rows * linear.cols);
  if (linear.codes.stored_dtype == "I8") {
    const int middle = middle_code(linear);
    std::ranges::transform(linear.codes.read().values<int8_t>(), codes.begin(), [&](int code) {
      if (code < -middle || code >= middle)
        refuse("'{}' holds {}, which has more than {} bits", printable(linear.module), code, bits_of(linear));
      return static_cast<uint8_t>(code + middle);
    });
    return codes;
  }
  const Fields stored(linear.codes, bits_of(linear));
  for (int64_t row = 0; row < linear.rows; ++row) {
    for (int64_t col = 0; col < linear.cols; ++col) {
      codes[row * linear.cols + col] =
          static_cast<uint8_t>(linear.packer == Packer::CompressedTensors ? stored.across(row, col)
                               : linear.packer == Packer::Awq             ? stored.across_awq(col, row)
                                                                          : stored.down(col, row));
    }
  }
  return codes;
}

}  // namespace

bool is_integer_linear(WeightFiles& files, const std::string& module, int64_t cols,
                       const LinearFormat& declared) {
  if (declared.scheme.empty()) return false;
  const Quantization weights = find_scheme(declared.scheme).weights;
  if (weights.element->kind == FormatKind::Float) return false;
  if (!files.has(module + ".weight")) return true;
  const StoredTensor& codes = files.get(module + ".weight");
  return weights.blocked() && codes.stored_dtype == "I8" &&
         (declared.packer == Packer::W4afp8 || codes.type.shape.back() == cols);
}

Linear find_integer_linear(WeightFiles& files, const std::string& module, int64_t rows, int64_t cols,
                           const LinearFormat& format, const Format& dtype) {
  Linear linear{module, find_scheme(format.scheme).name, rows, cols};
  linear.packer = format.packer;
  linear.options = {.dtype = &dtype, .group_size = format.group_size};
  const int64_t per_word = kWordBits / bits_of(linear);
  const int64_t group_size = linear.weights().blocked() ? linear.weights().block_cols : cols;
  if (cols % group_size != 0 || cols % per_word != 0 || rows % per_word != 0) {
    refuse("'{}' is [{},{}], which is not whole words of {} codes and whole groups of {}", printable(module),
           rows, cols, per_word, group_size);
  }
  linear.codes = find_codes(files, linear, format.packer);
  linear.scale = find_scale(files, linear, format.packer, dtype);
  linear.input_scale = find_input_scale(files, module);
  const bool by_output = stores_by_output(format.packer);
  check_group_order(files, module + (by_output ? ".weight_g_idx" : ".g_idx"), linear);

  const std::string zero_name = module + (by_output ? ".weight_zero_point" : ".qzeros");
  if (!format.zero_points && !files.has(zero_name)) return linear;
  const Tensor zeros = read_zero_points(files, zero_name, linear, format.packer);
  if (format.zero_points) {
    linear.zero_points = zeros;
  } else if (std::ranges::count(zeros.values<uint8_t>(), middle_code(linear)) != zeros.size()) {
    refuse("its quantization is symmetric, but '{}' has zero points other than {}", printable(zero_name),
           middle_code(linear));
  }
  return linear;
}

Tensor read_integer_codes(const Linear& linear) {
  const Quantization weights = linear.weights();
  const Shape shape{linear.rows, weights.element->packed() ? linear.cols / 2 : linear.cols};
  if (weights.element->packed() && linear.packer == Packer::CompressedTensors &&
      linear.codes.stored_dtype == "I32")
    return linear.codes.bytes.reinterpreted(DType::U8, shape);
  Tensor codes = Tensor::uninitialized(weights.element->storage, shape);
  const std::span<std::byte> bytes = codes.mutable_bytes();
  // Flipping its top bit turns a signed code into one with an offset, and back.
  if (linear.packer == Packer::W4afp8) {
    std::ranges::transform(linear.codes.bytes.bytes(), bytes.begin(),
                           [](std::byte pair) { return pair ^ std::byte{0x88}; });
    return codes;
  }
  const std::vector<uint8_t> unpacked = unpacked_codes(linear);
  const bool packed = weights.element->packed();
  for (size_t i = 0; i < bytes.size(); ++i)
    bytes[i] =
        static_cast<std::byte>(packed ? unpacked[2 * i] | unpacked[2 * i + 1] << 4 : unpacked[i] ^ 0x80);
  return codes;
}

Tensor read_integer_scale(const Linear& linear) {
  const Quantization weights = linear.weights();
  const Tensor stored = linear.scale.value().read();
  const Tensor scales =
      as_format(stores_by_output(linear.packer.value()) ? stored : transpose(stored), *weights.scale);
  return weights.blocked() ? scales : scales.reshaped({linear.rows});
}

}  // namespace moecheck
