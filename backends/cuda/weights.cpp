#include "weights.h"

#include <algorithm>
#include <utility>

#include "errors.h"

namespace cuda_backend {
namespace {

int expert_count(const Call& call, const std::string& name) {
  return call.tensor(name).ndim == 3 ? call.size(name, 0) : 1;
}

int64_t element_count(const DLTensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) count *= tensor.shape[axis];
  return count;
}

int factor_words(const Call& call, const Scheme& scheme, const std::vector<std::string>& sources) {
  const WeightCode code = scheme.weights.code;
  if (code != WeightCode::Int4 ||
      scheme.weights.block_columns % (piece_steps(code) * step_columns(code)) != 0)
    return most_factor_words(code, scheme.dtype);
  return std::ranges::any_of(sources, [&](const std::string& source) { return call.has(source + "_zero"); })
             ? 2
             : 1;
}

}  // namespace

PackedMatrix::PackedMatrix(const Call& call, const Scheme& scheme, std::vector<std::string> sources,
                           std::string bias, bool activated)
    : scheme_(scheme),
      sources_(std::move(sources)),
      bias_(std::move(bias)),
      gated_(activated && call.flag("gated", true)),
      rows_(call.size(sources_.front(), -2)),
      columns_(call.size(sources_.front(), -1) * (code_bits(scheme.weights.code) == 4 ? 2 : 1)),
      results_(round_up(used_results(), activated ? step_columns(scheme.weights.code) : 8)),
      used_tiles_(ceil_div(results_, gated_ ? kTileRows / 2 : kTileRows)) {
  require(rows_ > 0 && columns_ > 0, "a weight matrix is empty");
  const bool scales_steps = scheme.multiplies_codes() && scheme.weights.block_scales != ScaleCode::None;
  require(!gated_ || !scales_steps || used_results() % 64 == 0,
          "fp8_block needs an intermediate size that is a multiple of 64");
  for (const std::string& source : sources_) experts_ += expert_count(call, source);
  packed_.tiles = round_up(used_tiles_, kTileMultiple);
  packed_.steps = ceil_div(columns_, step_columns(scheme.weights.code));
  packed_.pieces = ceil_div(packed_.steps, piece_steps(scheme.weights.code));
  packed_.factor_words = factor_words(call, scheme, sources_);
  packed_.code = scheme.weights.code;
  packed_.integer = scheme.weights.integer;
  packed_.restores_nvfp4 = !scheme.activations.has_row_scales();
  packed_.dtype = scheme.dtype;
}

void PackedMatrix::allocate(const Call& call) {
  const size_t tiles = static_cast<size_t>(experts_) * packed_.tiles;
  const auto add = [&](size_t bytes) { return memory_.emplace_back(allocate_device_memory(bytes)).get(); };
  const auto add_floats = [&](size_t count) { return static_cast<float*>(add(count * sizeof(float))); };
  packed_.codes = static_cast<uint8_t*>(add(tiles * packed_.pieces * packed_.piece_bytes()));
  if (packed_.code == WeightCode::E4m3) packed_.block_scales = add_floats(tiles * packed_.pieces * 4);
  if (!scheme_.weights.outer_scales.empty() || scheme_.activations.has_row_scales())
    packed_.row_scales = add_floats(tiles * kTileRows);
  if (call.has(bias_)) packed_.row_bias = add_floats(tiles * kTileRows);
  if (may_have_large_scales(packed_.code, packed_.dtype))
    packed_.large_scales = static_cast<uint8_t*>(add(experts_));
}

void PackedMatrix::pack(const Call& call, const Stream& stream) {
  if (memory_.empty()) allocate(call);
  const WeightFormat& format = scheme_.weights;
  PackWeights args{.packed = packed_,
                   .bias = call.input<float>(bias_),
                   .scale_code = format.block_scales,
                   .block_rows = format.block_rows,
                   .block_columns = format.block_columns,
                   .rows = rows_,
                   .columns = columns_,
                   .gated = gated_};
  for (const std::string& source : sources_) {
    args.experts = expert_count(call, source);
    args.codes = call.input<uint8_t>(source);
    args.zero_points = call.input<uint8_t>(source + "_zero");
    if (format.block_scales != ScaleCode::None) args.block_scales = call.input<void>(source + "_scale");
    if (!format.outer_scales.empty() && args.experts > 0) {
      const DLTensor& scales = call.tensor(source + std::string(format.outer_scales));
      args.outer_scales = static_cast<const float*>(scales.data);
      args.outer_count = static_cast<int>(element_count(scales) / args.experts);
    }
    launch(args, stream);
    args.first_expert += args.experts;
    args.bias = nullptr;
  }
}

Weights::Weights(const Call& call) {
  if (call.op() == "gemm") b.emplace(call, read_scheme(call), std::vector<std::string>{"b"}, "", false);
  if (call.op() != "moe_layer" && call.op() != "experts") return;
  const bool has_shared = call.has("shared_w13");
  const bool fused = has_shared && call.flag("shared_fused", false);
  const auto sources = [&](const std::string& name) {
    return fused ? std::vector{name, "shared_" + name} : std::vector{name};
  };
  const Scheme scheme = read_scheme(call);
  routed =
      PackedExperts{{call, scheme, sources("w13"), "b13", true}, {call, scheme, sources("w2"), "b2", false}};
  if (has_shared && !fused) {
    const Scheme own = read_shared_scheme(call);
    shared = PackedExperts{{call, own, {"shared_w13"}, "", true}, {call, own, {"shared_w2"}, "", false}};
  }
  if (call.has("latent_down")) {
    const Scheme plain = plain_scheme(scheme.dtype);
    latent_down = PackedMatrix(call, plain, {"latent_down"}, "latent_down_bias", false);
    latent_up = PackedMatrix(call, plain, {"latent_up"}, "latent_up_bias", false);
  }
}

void Weights::pack(const Call& call, const Stream& stream) {
  for (std::optional<PackedExperts>* experts : {&routed, &shared}) {
    if (!*experts) continue;
    (*experts)->w13.pack(call, stream);
    (*experts)->w2.pack(call, stream);
  }
  for (std::optional<PackedMatrix>* matrix : {&latent_down, &latent_up, &b}) {
    if (*matrix) (*matrix)->pack(call, stream);
  }
}

}  // namespace cuda_backend
