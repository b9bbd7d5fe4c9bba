// Files that hold each projection of all experts in one tensor.
#include <algorithm>

#include "cases/checkpoints/stored_experts.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

// Where a canonical tensor comes from, and how one expert's slice of that differs from it.
struct Source {
  StoredTensor stored;
  bool transposed = false;
  bool interleaved = false;        // rows of gate and up alternate, once any transposition is undone
  std::optional<StoredTensor> up;  // the second half, where gate and up are stored apart
};
using Sources = std::map<std::string, Source>;

Tensor even_rows_first(const Tensor& tensor) {
  const int64_t half = tensor.dim(0) / 2;
  std::vector<int64_t> rows(2 * half);
  for (int64_t row = 0; row < 2 * half; ++row) rows[row] = 2 * (row % half) + row / half;
  return tensor.gather(rows);
}

TensorMap read_expert(const Sources& sources, const TensorTypes& types, int64_t expert) {
  TensorMap tensors;
  for (const auto& [name, source] : sources) {
    Tensor tensor = source.stored[expert].read();
    if (source.transposed) tensor = transpose(tensor);
    if (source.up) {
      const Tensor up = (*source.up)[expert].read();
      tensor = stack_rows(tensor, source.transposed ? transpose(up) : up);
    }
    if (source.interleaved) tensor = even_rows_first(tensor);
    const TensorType& type = types.at(name);
    tensors[name] = (type.dtype == DType::F32 ? as_format(tensor, kF32) : tensor).reshaped(type.shape);
  }
  return tensors;
}

class FusedTensors {
 public:
  FusedTensors(WeightFiles& files, const ModelConfig& config, const std::string& block,
               const LinearFormat& declared)
      : files_(files),
        declared_(declared),
        model_(config.model),
        hidden_(routed_hidden(config.model)),
        layout_(config.family->fused),
        gate_up_(block + config.family->fused_tensors.at(0)),
        up_(config.family->fused_tensors.size() == 3 ? block + config.family->fused_tensors.at(1) : ""),
        down_(block + config.family->fused_tensors.back()) {}

  std::optional<StoredExperts> find() {
    StoredExperts experts{.module = gate_up_};
    if (files_.has(gate_up_ + "_blocks")) {
      experts.scheme = add_mxfp4();
    } else if (files_.has(gate_up_)) {
      if (byte_width(files_.get(gate_up_).type.dtype) == 1) return find_quantized();
      experts.scheme = add_dense();
    } else {
      return std::nullopt;
    }
    TensorTypes types = expert_types(find_scheme(experts.scheme).weights, hidden_, model_.intermediate,
                                     model_.activation.gated);
    if (model_.expert_biases) {
      add("b13", gate_up_ + "_bias", {gemm1_width()}, "");
      add("b2", down_ + "_bias", {hidden_}, "");
      types.insert({{"b13", {DType::F32, {gemm1_width()}}}, {"b2", {DType::F32, {hidden_}}}});
    }
    experts.store = computed_experts(model_.experts, types, [sources = sources_, types](int64_t expert) {
      return read_expert(sources, types, expert);
    });
    return experts;
  }

 private:
  int64_t gemm1_width() const { return (model_.activation.gated ? 2 : 1) * model_.intermediate; }

  // An empty `dtype` stands for any float.
  void add(const std::string& name, const std::string& stored_name, Shape shape, std::string_view dtype,
           bool transposed = false) {
    if (transposed) std::ranges::reverse(shape);
    shape.insert(shape.begin(), model_.experts);
    StoredTensor stored = files_.get(stored_name, layout_ == FusedLayout::Flat && shape.size() == 3
                                                      ? Shape{shape[0] * shape[1], shape[2]}
                                                      : shape);
    stored.type.shape = shape;
    if (dtype.empty() ? !is_float(stored) : stored.stored_dtype != dtype) {
      refuse("the tensor '{}' is {}, but must be {}", printable(stored_name), stored.stored_dtype,
             dtype.empty() ? "F32, BF16 or F16" : dtype);
    }
    const bool alternates = layout_ == FusedLayout::Interleaved || layout_ == FusedLayout::PlainInterleaved;
    if (stored_name == up_) {
      sources_.at(name).up = stored;
    } else {
      sources_[name] = {stored, transposed, alternates && stored_name.starts_with(gate_up_)};
    }
  }

  // One expert's part of the fused tensor `stored` and of those beside it, which are called STORED_scale_inv
  // or STORED_weight_scale, or else are parts of its module. A scale without an expert axis is every
  // expert's.
  LinearSource source_of(const std::string& stored, int64_t expert, bool transposed) const {
    constexpr std::string_view kWeight = "weight";
    const bool in_module = stored.ends_with(".weight");
    const auto find = [=, this](std::string_view part) -> std::optional<StoredTensor> {
      std::vector<std::string> names{in_module ? stored.substr(0, stored.size() - kWeight.size()).append(part)
                                               : fmt::format("{}_{}", stored, part)};
      if (part.starts_with(kWeight)) names.push_back(stored + std::string(part.substr(kWeight.size())));
      const auto name = std::ranges::find_if(names, [&](const std::string& one) { return files_.has(one); });
      if (name == names.end()) return std::nullopt;
      const StoredTensor& tensor = files_.get(*name);
      if (element_count(tensor.type.shape) == 1) return tensor;
      if (tensor.type.shape.front() != model_.experts)
        refuse("the tensor '{}' is {}, but its first axis must be the {} experts", printable(*name),
               to_string(tensor), model_.experts);
      return tensor[expert];
    };
    return {stored, find, transposed};
  }

  StoredExperts find_quantized() const {
    if (model_.expert_biases || (layout_ != FusedLayout::Plain && layout_ != FusedLayout::Transposed &&
                                 layout_ != FusedLayout::Either)) {
      refuse(
          "the fused tensor '{}' is quantized, which is not supported with biases, or in this family's "
          "layout",
          printable(gate_up_));
    }
    const bool transposed =
        layout_ == FusedLayout::Either ? !looks_plain() : layout_ == FusedLayout::Transposed;
    std::vector<Mlp> mlps(model_.experts);
    for (int64_t expert = 0; expert < model_.experts; ++expert) {
      const auto find = [&](const std::string& stored, int64_t rows, int64_t cols) {
        return find_linear(source_of(stored, expert, transposed), rows, cols, declared_);
      };
      Mlp& mlp = mlps[expert];
      if (!up_.empty()) mlp.gate = find(gate_up_, model_.intermediate, hidden_);
      mlp.up = up_.empty() ? find(gate_up_, gemm1_width(), hidden_) : find(up_, model_.intermediate, hidden_);
      mlp.down = find(down_, hidden_, model_.intermediate);
    }
    return store_mlps(std::move(mlps), model_.activation.gated);
  }

  // Rows are never packed, so they tell it in any format.
  bool looks_plain() const {
    const auto has_rows = [&](const std::string& name, int64_t rows) {
      const Shape& shape = files_.get(name).type.shape;
      return shape.size() == 3 && shape[1] == rows;
    };
    return has_rows(gate_up_, gemm1_width()) && has_rows(down_, hidden_);
  }

  std::string_view add_dense() {
    const StoredTensor& gate_up = files_.get(gate_up_);
    const std::string& dtype = gate_up.stored_dtype;
    if (dtype != "BF16" && dtype != "F16") {
      refuse(
          "the fused tensor '{}' is {}, which is not supported; fused experts must be BF16, F16 or quantized",
          printable(gate_up_), dtype);
    }
    const bool transposed = layout_ == FusedLayout::Either
                                ? !looks_plain()
                                : layout_ == FusedLayout::Transposed || layout_ == FusedLayout::Interleaved;
    const int64_t rows = up_.empty() ? gemm1_width() : model_.intermediate;
    add("w13", gate_up_, {rows, hidden_}, dtype, transposed);
    if (!up_.empty()) add("w13", up_, {rows, hidden_}, dtype, transposed);
    add("w2", down_, {hidden_, model_.intermediate}, dtype, transposed || layout_ == FusedLayout::Flat);
    return dtype == "BF16" ? "bf16" : "fp16";
  }

  // Rows are outputs here, even where the family's 16-bit form is transposed.
  std::string_view add_mxfp4() {
    constexpr int64_t kBlock = 32;
    const auto add_weight = [&](const std::string& name, const std::string& stored, int64_t rows,
                                int64_t cols) {
      if (cols % kBlock != 0) refuse("MXFP4 weights need a multiple of {} columns, not {}", kBlock, cols);
      add(name, stored + "_blocks", {rows, cols / kBlock, kBlock / 2}, "U8");
      add(name + "_scale", stored + "_scales", {rows, cols / kBlock}, "U8");
    };
    add_weight("w13", gate_up_, gemm1_width(), hidden_);
    add_weight("w2", down_, hidden_, model_.intermediate);
    return "mxfp4_a16";
  }

  WeightFiles& files_;
  const LinearFormat& declared_;
  const Model& model_;
  int64_t hidden_;
  FusedLayout layout_;
  std::string gate_up_;
  std::string up_;  // empty unless `gate_up_` has only the gate
  std::string down_;
  Sources sources_;
};

}  // namespace

std::optional<StoredExperts> find_fused_experts(WeightFiles& files, const ModelConfig& config,
                                                const std::string& block, const LinearFormat& declared) {
  return FusedTensors(files, config, block, declared).find();
}

}  // namespace moecheck
