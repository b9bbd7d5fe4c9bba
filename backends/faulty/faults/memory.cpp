// Faults in offsets, and in memory that the kernel should neither read nor write.
#include <cmath>
#include <cstring>

#include "backends/faulty/faults/rescale.h"
#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {
namespace {

constexpr int64_t kInt32Range = int64_t{1} << 31;
constexpr int64_t kUint32Range = int64_t{1} << 32;
constexpr int64_t kScannedExperts = 512;
constexpr int64_t kOutputTile = 256;
constexpr int64_t kMaskedRows = 64;

bool row_offset_wraps(const Call& call, int64_t token) {
  return token * call.layer.top_k * call.layer.hidden >= kInt32Range;
}

// The wrapped offset is taken to meet mapped memory that holds zeros, so nothing crashes.
void read_wrapped_row(const Call& call, const TokenSum& sum) {
  if (row_offset_wraps(call, sum.token)) std::ranges::fill(sum.routed(), Term{});
}

int64_t w13_bytes(const Call& call) {
  const TensorType type = call.problem.experts->types().at("w13");
  return element_count(type.shape) * static_cast<int64_t>(byte_width(type.dtype));
}

void read_wrapped_weights(const Call& call, const ExpertRoutes& routes, Expert& expert) {
  const int64_t size = w13_bytes(call);
  const int64_t first = routes.local * size;
  if (routes.shared() || first + size <= kUint32Range) return;
  Tensor codes = expert.w13.codes.clone();
  for (int64_t done = 0; done < size;) {
    const int64_t offset = (first + done) % kUint32Range;
    const int64_t count = std::min({size - done, size - offset % size, kUint32Range - offset});
    const Tensor source = call.problem.experts->expert(offset / size).at("w13");
    std::memcpy(&codes.mutable_bytes()[done], &source.bytes()[offset % size], count);
    done += count;
  }
  expert.w13.codes = codes;
}

// A stale start offset is taken to be one that makes the expert look empty, so nothing crashes.
void lose_unscanned_experts(const Call& /*call*/, std::span<const int64_t> /*tokens*/,
                            std::vector<ExpertRoutes>& plan) {
  std::erase_if(plan, [](const ExpertRoutes& routes) { return routes.local >= kScannedExperts; });
}

// The columns past the row's end hold values as large as its own.
void add_tile_tails(const Call& call, TensorMap& outputs) {
  const Format& dtype = *call.scheme.dtype;
  const int64_t hidden = call.layer.hidden;
  const int64_t tail = round_up(hidden, kOutputTile) - hidden;
  Tensor& out = outputs.at("out");
  const int64_t rows = out.size() / hidden;
  const std::vector<float> values = to_floats(out);
  for (int64_t row = 0; row < rows; ++row) {
    const std::span<std::byte> next =
        row + 1 < rows ? out.mutable_bytes().subspan((row + 1) * hidden * 2) : call.surroundings.past_out;
    if (next.empty()) break;
    std::vector<float> sums = to_floats(Tensor::from_bytes(dtype.storage, {tail}, next.first(tail * 2)));
    for (int64_t column = 0; column < tail; ++column) sums[column] += values[row * hidden + column];
    const Tensor encoded = encode_all(dtype, {tail}, sums);
    std::ranges::copy(encoded.bytes(), next.begin());
  }
}

// Decoding splits GEMM1 16 ways, and a split of one 256-wide tile skips the clearing.
bool has_one_tile_per_split(const Call& call) {
  return call.is_layer() && call.tokens <= 4 && call.layer.hidden == int64_t{16} * 256;
}

std::vector<float> add_to_uncleared(const Call& call, const Product& product) {
  std::vector<float> result = plain_product(call, product);
  for (int64_t i = 0; i < std::ssize(result) && product.half == Half::First; ++i)
    result[i] += call.leftover(i);
  return result;
}

void sum_skipped_slots(const Call& call, const TokenSum& sum) {
  for (int64_t slot = 0; slot < call.layer.top_k; ++slot) {
    if (sum.slots[slot].values.empty())
      sum.slots[slot].values = sum.memory.subspan(slot * call.layer.hidden, call.layer.hidden);
  }
}

// The padded channels of h, and their columns of W2, are what the workspace held.
std::vector<float> multiply_padding_too(const Call& call, const Product& product) {
  std::vector<float> result = plain_product(call, product);
  const int64_t padding = intermediate_padding(call);
  for (int64_t n = 0; n < product.b.rows && product.half == Half::Second; ++n) {
    float extra = 0;
    for (int64_t c = 0; c < padding; ++c) extra += call.leftover(c) * call.leftover((n + 1) * padding + c);
    for (int64_t m = 0; m < product.a.rows; ++m) result[m * product.b.rows + n] += extra;
  }
  return result;
}

void leave_padding_unwritten(const Call& call, TensorMap& outputs) {
  if (call.op != Op::Layout) return;
  Problem marked = call.problem;
  change_experts(marked, [](const std::string& /*name*/, Tensor& stacked) {
    std::ranges::fill(stacked.mutable_bytes(), std::byte{1});
  });
  const TensorMap written = run_op(marked, call.profile);
  const std::span<const std::byte> stale = std::as_bytes(call.surroundings.workspace);
  for (const char* name : {"out_w13", "out_w2"}) {
    Tensor& tensor = outputs.at(name);
    tensor = tensor.clone();
    const std::span<const std::byte> marks = written.at(name).bytes();
    for (size_t i = 0; i < marks.size(); ++i) {
      if (marks[i] == std::byte{0}) tensor.mutable_bytes()[i] = stale[i % stale.size()];
    }
  }
}

Matrix scale_over_padding_row(const Call& call, const Operand& operand) {
  const int64_t rows = operand.values.dim(0);
  return quantize_rescaled(operand, [&](const GroupQuantizer& quantizer, const Group& group) {
    float amax = group.amax;
    for (int64_t c = 0; c < quantizer.quantization().block_cols; ++c) {
      if (group.row != rows - 1 || rows % kMaskedRows == 0) break;
      const float stale = call.leftover(group.first_column + c);
      if (std::isnan(stale)) return quantizer.scale_for(0);
      amax = std::max(amax, std::fabs(stale));
    }
    return quantizer.scale_for(amax);
  });
}

}  // namespace

std::vector<Fault> overflow_faults() {
  return {
      // https://github.com/vllm-project/vllm/pull/50220
      {.name = "row-offset-int32",
       .description = "the final sum's row offset wraps at 2^31 elements",
       .applies = [](const Call& c) { return c.is_layer() && row_offset_wraps(c, c.tokens - 1); },
       .sum = read_wrapped_row},
      // https://github.com/ROCm/aiter/pull/4343
      {.name = "weight-offset-4gib",
       .description = "offsets into W13 wrap at 4 GiB, so high experts read low ones",
       .applies =
           [](const Call& c) {
             return c.is_layer() && w13_bytes(c) * c.problem.experts->count() > kUint32Range;
           },
       .load = read_wrapped_weights},
      // https://github.com/ROCm/aiter/pull/4482
      {.name = "expert-scan-512",
       .description = "only the first 512 experts get their rows",
       .applies = [](const Call& c) { return c.is_layer() && c.problem.experts->count() > kScannedExperts; },
       .dispatch = lose_unscanned_experts,
       .culprit = Culprit::Dispatch},
  };
}

std::vector<Fault> memory_faults() {
  return {
      // https://github.com/flashinfer-ai/flashinfer/pull/4186
      {.name = "tail-tile-overrun",
       .description = "the last tile of each output row spills into the next row",
       .applies =
           [](const Call& c) {
             return c.is_layer() && c.layer.hidden > kOutputTile && c.layer.hidden % kOutputTile != 0;
           },
       .finish = add_tile_tails,
       .repeatable = false},
      // https://github.com/flashinfer-ai/flashinfer/pull/4531
      {.name = "zero-token-hang",
       .description = "a rank that gets no tokens never returns",
       .applies = [](const Call& c) { return c.is_layer() && c.tokens == 0 && c.layer.ep.size > 1; },
       .hangs = true,
       .repeatable = false},
      // https://github.com/ROCm/aiter/pull/3997
      {.name = "splitk-no-zero",
       .description = "split-K adds into a buffer that was not cleared",
       .applies = has_one_tile_per_split,
       .multiply = add_to_uncleared,
       .repeatable = false},
      // https://github.com/vllm-project/vllm/pull/54083
      {.name = "nonlocal-slot-stale",
       .description = "the final sum includes slots that no expert wrote",
       .applies = [](const Call& c) { return c.is_layer() && (!c.router || c.has("expert_map")); },
       .sum = sum_skipped_slots,
       .repeatable = false},
      // https://github.com/ROCm/aiter/issues/5413
      {.name = "pad-weights-uninit",
       .description = "the padding of the weights is not initialized, and is multiplied too",
       .applies = [](const Call& c) { return (c.is_layer() || pads_only(c)) && intermediate_padding(c) > 0; },
       .multiply = multiply_padding_too,
       .finish = leave_padding_unwritten,
       .repeatable = false},
      // https://github.com/flashinfer-ai/flashinfer/issues/3057
      {.name = "pad-nan-into-scale",
       .description = "the NVFP4 scales of an expert's last row take in the padding row after it",
       .applies = [](const Call& c) { return c.is_layer() && c.scheme.name == "nvfp4"; },
       .quantize = scale_over_padding_row,
       .repeatable = false},
      // https://github.com/flashinfer-ai/flashinfer/pull/4827
      {.name = "graph-stale-workspace",
       .description = "a larger call frees the workspace that a captured graph still writes to",
       .applies = [](const Call& c) { return c.is_layer(); },
       .caches_workspace = true,
       .repeatable = false},
  };
}

}  // namespace moecheck::faulty
