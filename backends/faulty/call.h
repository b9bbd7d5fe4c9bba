// One call of the model kernel, as the kernel understands it. A fault may make it misunderstand.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "backends/faulty/mutation.h"
#include "reference/ops/ops.h"
#include "reference/ops/problem.h"

namespace moecheck::faulty {

// What a kernel may keep from call to call.
struct Caches {
  std::map<std::pair<std::string_view, Shape>, bool> gated_by_shape;  // by the scheme and W13's shape
  std::map<const std::byte*, TensorMap> experts_by_address;
};

// What a kernel meets besides its tensors. By default memory is fresh, and holds zeros.
struct Surroundings {
  std::span<float> workspace;     // empty, or workspace_floats() of whatever was there before
  Tensor unstrided_logits;        // with padded rows: the first T·E elements of their buffer
  std::span<std::byte> past_out;  // the memory that follows `out`
  uint64_t earlier_calls = 0;
  Caches* caches = nullptr;
  std::optional<std::vector<int64_t>> tokens;  // compute only these rows of a layer, ascending
};

struct Call {
  // Reads parameters and shapes only, so the tensors need no data.
  explicit Call(Problem given, Surroundings around = {});

  bool is_layer() const { return op == Op::MoeLayer; }
  bool multiplies() const { return is_layer() || op == Op::Gemm; }
  bool quantizes() const { return (is_layer() || op == Op::Quantize) && scheme.activations.scaled(); }
  bool activates() const { return is_layer() || op == Op::Activation; }
  bool has(std::string_view tensor) const;
  // The width of a route's row of the workspace is `hidden`. After the slots of a chunk comes spare room.
  int64_t chunk_tokens() const;
  int64_t workspace_floats() const;
  // What the spare room of the workspace holds. Any index will do.
  float leftover(int64_t index) const;

  Problem problem;
  Surroundings surroundings;
  Op op;
  Scheme scheme;
  LayerSpec layer;  // of a layer or a layout
  std::string layout;
  int64_t tokens = 0;
  std::optional<Router> router;
  Activation activation;
  Activation shared_activation;
  Mutation mutation;
  std::optional<Matrix> quantized_x;  // as it arrived
  // A legal one: fp32 sums, with 16-bit stores after GEMM1, the activation and GEMM2.
  Profile profile;
};

}  // namespace moecheck::faulty
