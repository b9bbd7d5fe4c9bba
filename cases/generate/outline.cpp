#include "cases/generate/outline.h"

#include <algorithm>

#include "cases/generate/recipe.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

class BlankMatrix final : public MatrixRecipe {
 public:
  float tensor_scale() const override { return 1; }
  void scales(int64_t /*row*/, int64_t /*first_block*/, std::span<float> scales) const override {
    std::ranges::fill(scales, 1.0F);
  }
  uint8_t zero_point(int64_t /*row*/, int64_t /*block*/) const override { return 0; }
  void codes(int64_t /*row*/, int64_t /*first_col*/, int64_t /*cols*/, std::byte* /*codes*/) const override {}
  float bias(int64_t /*row*/) const override { return 0; }
};

class BlankLayer final : public LayerRecipe {
 public:
  explicit BlankLayer(CaseLine line) : line_(std::move(line)) {}

  std::unique_ptr<MatrixRecipe> matrix(int64_t /*expert*/, Part /*part*/) const override {
    return std::make_unique<BlankMatrix>();
  }
  // Only a shared expert's gate reads it. Otherwise its pages are never touched.
  Tensor x() const override {
    const DType dtype = line_.scheme.dtype->storage;
    const Shape shape{line_.tokens, line_.hidden};
    return line_.shared == SharedExpert::Gated ? Tensor(dtype, shape) : Tensor::uninitialized(dtype, shape);
  }
  float x_scale() const override { return 1; }
  float act_scale() const override { return 1; }
  std::vector<float> shared_gate() const override { return std::vector<float>(line_.hidden); }

 private:
  CaseLine line_;
};

}  // namespace

Problem outline_layer(const CaseLine& line) {
  if (line.op != Op::MoeLayer) refuse("only a whole layer's work can be counted without running it");
  return layer_from_recipe(line, checked_layer_spec(line), std::make_shared<BlankLayer>(line));
}

}  // namespace moecheck
