#include "quantized_rows.h"

#include "errors.h"

namespace cuda_backend {
namespace {

enum class ScaleOrder : uint8_t { Rows, Columns, Packed };

// Of `groups` scales for each row of the input `like`.
ScaleLayout read_scale_layout(const Call& call, const std::string& like, uint32_t groups) {
  require(int64_t{call.row_count(like)} * groups <= INT32_MAX, "more than 2^31 scales");
  const auto order =
      static_cast<ScaleOrder>(call.choice("scale_layout", "rows", {"rows", "columns", "packed"}));
  if (order == ScaleOrder::Rows || groups == 0) return {.row_pitch = groups};
  const bool packed = order == ScaleOrder::Packed;
  const uint32_t rows = call.size(like, -2);
  const uint32_t stored = packed ? ceil_div(groups, 4U) : groups;
  return {1, rows, call.tensor(like).ndim > 2 ? (stored - 1) * rows : 0, rows, packed};
}

QuantizedRows with_arrays(QuantizedRows rows, void* codes, void* scales, void* second_scales) {
  rows.codes = static_cast<uint8_t*>(codes);
  if (rows.format.group != 0) rows.block_scales = scales;
  rows.row_scales = static_cast<float*>(rows.format.group != 0 ? second_scales : scales);
  return rows;
}

}  // namespace

QuantizedRows quantized_input(const Call& call, const ActivationFormat& format, const std::string& name,
                              int columns) {
  const DLTensor& codes = call.tensor(name);
  const DLTensor& scales = call.tensor(name + "_scale");
  require(scales.ndim < 2 || scales.shape[scales.ndim - 2] < 2 ||
              scales.strides[scales.ndim - 2] == scales.shape[scales.ndim - 1],
          "the rows of " + name + "_scale may not be padded");
  const QuantizedRows rows{.format = format,
                           .columns = columns,
                           .scale_layout = read_scale_layout(call, name, format.groups(columns))};
  QuantizedRows given =
      with_arrays(rows, codes.data, scales.data,
                  format.quantizer == Quantizer::Nvfp4Token ? call.tensor(name + "_scale2").data : nullptr);
  given.codes_pitch = codes.strides[codes.ndim - 2];
  return given;
}

QuantizedRows quantized_output(const Call& call, const ActivationFormat& format, const std::string& like,
                               int columns) {
  require(format.quantizer != Quantizer::None, "this scheme does not quantize its activations");
  const QuantizedRows rows{.format = format,
                           .columns = columns,
                           .codes_pitch = format.code_bytes(columns),
                           .scale_layout = read_scale_layout(call, like, format.groups(columns))};
  return with_arrays(rows, call.output<void>("q"), call.output<void>("scale"), call.output<void>("scale2"));
}

void add_quantizer(Queue& queue, Quantize args) {
  const ActivationFormat& format = args.result.format;
  if (format.is_per_row() || format.quantizer == Quantizer::Fp8Tensor) {
    const int64_t rows = args.input.rows.count;
    auto* maxima = queue.allocate<float>(rows + 1);  // KeepLargest writes even without rows
    queue.add(FindRowMaxima{args.input, maxima});
    if (format.is_per_tensor()) queue.add(KeepLargest{maxima, rows});
    args.given = maxima;
  }
  queue.add(args);
}

}  // namespace cuda_backend
