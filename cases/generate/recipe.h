// What the generators share: the streams of a line, and recipes, from which any part of a layer can be made
// without the rest.
#pragma once

#include <memory>

#include "cases/generate/case_line.h"
#include "cases/generate/random.h"

namespace moecheck {

inline Random weight_stream(const CaseLine& line) { return Random(line.seed).of("weights"); }
inline Random token_stream(const CaseLine& line) { return Random(line.seed).of("tokens")[line.token_seed]; }

inline constexpr int64_t kSixteenBitCodes = 65536;

// NVFP4's global scale is never computed over a whole call.
inline bool needs_static_scales(const Scheme& scheme) {
  return scheme.activations.global_scale && scheme.activations.takes_static_scale();
}

// Refuses an x past the limits.
void check_token_sizes(int64_t tokens, int64_t hidden);
// The part of check_case_line() that holds each size to its limits.
void check_sizes(const CaseLine& line);
// check_case_line(), which gives the layer before it is sharded.
LayerSpec checked_layer_spec(const CaseLine& line);
// Absent without a shared expert.
std::optional<Scheme> shared_scheme_of(const CaseLine& line);
// The shared expert's intermediate size, before it is sharded.
int64_t shared_width(const CaseLine& line);
// The routed experts', and then the shared one's.
std::vector<ExpertWidths> expert_widths(const CaseLine& line);
// The line without the keys that leave its experts alone.
std::string expert_identity(const CaseLine& line);

// One stored matrix. Rows and columns are those of the whole, and only what its format has is asked for.
class MatrixRecipe {
 public:
  virtual ~MatrixRecipe() = default;
  // The per-tensor scale, or the global one above the blocks'.
  virtual float tensor_scale() const = 0;
  // Writes the scales of the blocks that start in `row`, from `first_block` on. They are then rounded to the
  // scale's format.
  virtual void scales(int64_t row, int64_t first_block, std::span<float> scales) const = 0;
  virtual uint8_t zero_point(int64_t row, int64_t block) const = 0;
  virtual void codes(int64_t row, int64_t first_col, int64_t cols, std::byte* codes) const = 0;
  virtual float bias(int64_t row) const = 0;
};

enum class Part : uint8_t { Gate, Up, Down };

class LayerRecipe {
 public:
  virtual ~LayerRecipe() = default;
  // The shared expert's id is the number of routed experts. The result lives no longer than this recipe.
  virtual std::unique_ptr<MatrixRecipe> matrix(int64_t expert, Part part) const = 0;
  virtual Tensor x() const = 0;
  virtual float x_scale() const = 0;
  virtual float act_scale() const = 0;
  virtual std::vector<float> shared_gate() const = 0;
};

// The same part of one or two matrices, which are stored one above the other.
struct Window {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_col = 0;
  int64_t cols = 0;
};

// Fills the tensor `name` of `tensors`, and those of its scales and zero points that are there.
void write_matrices(std::span<const MatrixRecipe* const> matrices, const Quantization& quantization,
                    const Window& window, const std::string& name, const TensorMap& tensors);
// For negative_scales: flips the sign of half of the 16-bit group scales of the matrices in that window.
void negate_some_scales(Random random, const Window& window, const Quantization& quantization, Tensor scales);

TensorMap allocate_tensors(const TensorTypes& types);

// The routed experts of one rank. The cost of an expert is that of this rank's part of it.
std::shared_ptr<const ExpertStore> generated_experts(const CaseLine& line,
                                                     std::shared_ptr<const LayerRecipe> recipe, Rank tp,
                                                     Rank ep);
// The whole shared expert's tensors.
TensorMap generate_shared_expert(const CaseLine& line, const LayerRecipe& recipe);

// This rank's layer, with its routing.
Problem layer_from_recipe(const CaseLine& line, const LayerSpec& spec,
                          const std::shared_ptr<const LayerRecipe>& recipe);

}  // namespace moecheck
