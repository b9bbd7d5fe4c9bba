#include "cases/checkpoints/linear.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cases/checkpoints/integer_linear.h"
#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/formats/convert.h"
#include "reference/formats/matrix.h"

namespace moecheck {
namespace {

// The names of a linear's tensors under its module.
struct Convention {
  std::string_view scheme;
  std::string_view dtype;  // of the codes, as stored
  std::string_view scale;
  std::string_view tensor_scale;
  std::string_view codes = "weight";
  std::string_view input_scale = "input_scale";
  bool inverted = false;  // tensor and input scales divide
};

// The first that fits is taken. Despite its name, weight_scale_inv multiplies.
constexpr auto kConventions = std::to_array<Convention>({
    {"bf16", "BF16"},
    {"fp16", "F16"},
    {"fp8_block", "F8_E4M3", "weight_scale_inv"},
    {"fp8_block", "F8_E4M3", "weight_scale"},  // compressed-tensors
    {"fp8_block", "F8_E4M3", "scale"},         // DeepSeek-V4
    {"fp8_channel", "F8_E4M3", "weight_scale"},
    {"fp8_tensor", "F8_E4M3", "", "weight_scale"},
    {"fp8_tensor", "F8_E4M3", "", "weight_scale_inv"},
    {"int8", "I8", "weight_scale"},
    {"mxfp4_a8", "I8", "scale"},                        // DeepSeek-V4
    {"nvfp4", "U8", "weight_scale", "weight_scale_2"},  // ModelOpt
    {"nvfp4", "U8", "weight_scale", "weight_global_scale", "weight_packed", "input_global_scale", true},
    {"mxfp4", "U8", "weight_scale"},                       // Quark
    {"mxfp4", "U8", "weight_scale", "", "weight_packed"},  // compressed-tensors
    {"mxfp8", "F8_E4M3", "weight_scale_inv"},
    {"mxfp8", "F8_E4M3", "weight_scale"},  // ModelOpt, compressed-tensors
});

// A tensor that is there and goes unread would change the layer in silence.
constexpr auto kParts = std::to_array<std::string_view>(
    {"weight", "weight_packed", "weight_scale", "weight_scale_inv", "scale", "weight_scale_2",
     "weight_global_scale", "weight_zero_point", "weight_g_idx", "pre_quant_scale", "qweight", "bias"});

using Parts = std::map<std::string_view, StoredTensor>;

bool is_scalar(const StoredTensor& tensor) {
  return is_float(tensor) && element_count(tensor.type.shape) == 1;
}

bool holds_exponents(const StoredTensor& tensor) {
  return tensor.stored_dtype == "F8_E8M0" || tensor.stored_dtype == "U8";
}

bool scale_fits(const StoredTensor& scale, const Quantization& quantization, const Shape& shape) {
  const bool is_column = shape.size() == 1 && scale.type.shape == Shape{shape[0], 1};
  if (scale.type.shape != shape && !is_column) return false;
  if (quantization.scale == &kE4m3) return scale.stored_dtype == "F8_E4M3";
  return holds_exponents(scale) || (quantization.scale == &kF32 && is_float(scale));
}

SchemeOptions options_of(const Convention& convention, const LinearFormat& declared) {
  const auto has_blocks = [](std::string_view scheme) {
    return !scheme.empty() && find_scheme(scheme).weights.block_rows > 1;
  };
  return {.group_size =
              has_blocks(convention.scheme) && has_blocks(declared.scheme) ? declared.group_size : 0};
}

bool fits(const Convention& convention, const Parts& parts, int64_t rows, int64_t cols,
          const LinearFormat& declared) {
  size_t named = 0;
  for (const std::string_view name : {convention.codes, convention.scale, convention.tensor_scale}) {
    if (name.empty()) continue;
    if (!parts.contains(name)) return false;
    ++named;
  }
  const StoredTensor& codes = parts.at(convention.codes);
  if (named != parts.size() || codes.stored_dtype != convention.dtype) return false;
  const Quantization quantization = find_scheme(convention.scheme, options_of(convention, declared)).weights;
  const TensorTypes types = weight_types("w", quantization, rows, cols);
  return codes.type.shape == types.at("w").shape &&
         (convention.scale.empty() ||
          scale_fits(parts.at(convention.scale), quantization, types.at("w_scale").shape)) &&
         (convention.tensor_scale.empty() || is_scalar(parts.at(convention.tensor_scale)));
}

StoredTensor with_axes_swapped(StoredTensor tensor) {
  std::ranges::reverse(tensor.type.shape);
  return tensor;
}

// `stored` has the shape that the result has.
Tensor read_matrix_of(const Linear& linear, const StoredTensor& stored) {
  const bool swaps = linear.transposed && stored.type.shape.size() == 2;
  return swaps ? transpose(with_axes_swapped(stored).read()) : stored.read();
}

[[noreturn]] void refuse_parts(const std::string& module, const Parts& parts, int64_t rows, int64_t cols) {
  if (!parts.contains("weight") && !parts.contains("weight_packed") && !parts.contains("qweight")) {
    refuse("the projection '{}' is missing; every expert needs its gate, up and down weights",
           printable(module));
  }
  std::vector<std::string> found;
  for (const auto& [name, tensor] : parts) found.push_back(fmt::format("{} {}", name, to_string(tensor)));
  refuse(
      "'{}' has {}, which is no supported form of the [{},{}] weight that config.json calls for (supported: "
      "BF16, F16, and FP8, INT8, MXFP8, MXFP4 or NVFP4 with their scales, and integers in groups where they "
      "are declared; see docs/checkpoints.md)",
      printable(module), join(found, ", "), rows, cols);
}

}  // namespace

Tensor Linear::read_codes() const {
  if (packer) return read_integer_codes(*this);
  return read_matrix_of(*this, codes).reinterpreted(weights().element->storage, codes.type.shape);
}

Tensor Linear::read_scale() const {
  if (!scale) return {};
  if (packer) return read_integer_scale(*this);
  const Quantization quantization = weights();
  Tensor stored =
      read_matrix_of(*this, *scale).reshaped(weight_types("w", quantization, rows, cols).at("w_scale").shape);
  if (quantization.scale != &kF32) return stored;
  return holds_exponents(*scale) ? f32_tensor(stored.shape(), decode_all(kE8m0, stored))
                                 : as_format(stored, kF32);
}

LinearSource module_source(WeightFiles& files, const std::string& module) {
  return {module, [&files, module](std::string_view part) {
            const std::string name = fmt::format("{}.{}", module, part);
            return files.has(name) ? std::optional(files.get(name)) : std::nullopt;
          }};
}

std::optional<float> read_scalar(const LinearSource& source, std::string_view part, bool inverted) {
  const std::optional<StoredTensor> tensor = source.find(part);
  if (!tensor) return std::nullopt;
  const std::string name = printable(fmt::format("{}.{}", source.module, part));
  if (!is_scalar(*tensor)) refuse("the tensor '{}' is {}, but must be one float", name, to_string(*tensor));
  const float stored = to_floats(tensor->read())[0];
  const float value = inverted ? 1 / stored : stored;
  if (!std::isfinite(value) || value < 0) refuse("the scale '{}' is {}, which is no scale", name, stored);
  return value;
}

Linear find_linear(const LinearSource& source, int64_t rows, int64_t cols, const LinearFormat& declared) {
  Parts parts;
  for (const std::string_view part : kParts) {
    if (const std::optional<StoredTensor> tensor = source.find(part))
      parts[part] = source.transposed ? with_axes_swapped(*tensor) : *tensor;
  }
  const auto is_it = [&](const Convention& row) { return fits(row, parts, rows, cols, declared); };
  // In a small matrix, one block or one row has one scale too, so what is declared is tried first.
  const auto* found = std::ranges::find_if(kConventions, [&](const Convention& row) {
    return !declared.scheme.empty() &&
           find_scheme(row.scheme).weights == find_scheme(declared.scheme).weights && is_it(row);
  });
  if (found == kConventions.end()) found = std::ranges::find_if(kConventions, is_it);
  if (found == kConventions.end()) refuse_parts(source.module, parts, rows, cols);

  Linear linear{source.module, found->scheme, rows, cols, parts.at(found->codes)};
  linear.options = options_of(*found, declared);
  linear.transposed = source.transposed;
  if (!found->scale.empty()) linear.scale = parts.at(found->scale);
  if (!found->tensor_scale.empty())
    linear.tensor_scale = read_scalar(source, found->tensor_scale, found->inverted);
  linear.input_scale = read_scalar(source, found->input_scale, found->inverted);
  return linear;
}

}  // namespace moecheck
