// The faults of each stage, and what several of them need. A link above a fault is the public report that it
// models. None was reproduced on a GPU, and where the real fault could crash, the model gives the quieter
// wrong answer.
#pragma once

#include <algorithm>

#include "backends/faulty/kernel.h"
#include "reference/formats/convert.h"

namespace moecheck::faulty {

std::vector<Fault> routing_faults();
std::vector<Fault> quantization_faults();
std::vector<Fault> layout_faults();
std::vector<Fault> activation_faults();
std::vector<Fault> combine_faults();
std::vector<Fault> rank_faults();
std::vector<Fault> overflow_faults();
std::vector<Fault> memory_faults();
std::vector<Fault> claim_faults();
std::vector<Fault> data_path_faults();
std::vector<Fault> precision_faults();
std::vector<Fault> size_faults();
std::vector<Fault> state_faults();
std::vector<Fault> invented_faults();

// Kernels pad the intermediate size to a multiple of this.
inline constexpr int64_t kPaddedWidth = 128;
inline int64_t intermediate_padding(const Call& call) {
  return round_up(call.layer.intermediate, kPaddedWidth) - call.layer.intermediate;
}
// Whether the op is a layout that only pads.
inline bool pads_only(const Call& call) { return call.layout == "padded_128" || call.layout == "padded_256"; }

// Gives both quantizers these fields (docs/profiles.md).
inline void set_quantizer_fields(Call& call, std::string_view fields) {
  call.profile.x_quant.append("/").append(fields);
  call.profile.act_quant.append("/").append(fields);
}

void truncate_all(const Format& format, std::span<float> values);
// Each replaces a matrix's own, as plain numbers in the order in which they are stored.
void change_codes(Matrix& matrix, const std::function<void(std::span<float>)>& change);
void change_block_scales(Matrix& matrix, const std::function<void(std::span<float>)>& change);
// Changes `out` and rounds it to the layer's dtype. The kernel's profile must leave `out` in fp32.
void store_out(const Call& call, TensorMap& outputs, const std::function<void(std::span<float>)>& change);

// Replaces the experts' tensors, stacked, with what `change` makes of each.
void change_experts(Problem& problem, const std::function<void(const std::string& name, Tensor&)>& change);

// The product over the columns [begin, end) alone, with no bias.
std::vector<float> partial_product(const Call& call, const Product& product, int64_t begin, int64_t end);
void add_bias(const Product& product, std::span<float> result);

}  // namespace moecheck::faulty
