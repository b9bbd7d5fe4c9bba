#include "harness/diagnose/known_fault.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "backends/faulty/kernel.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/ops/quantize_results.h"

namespace moecheck {
namespace {

// The budget for one run of the model kernel, of which there are about a dozen.
constexpr double kMostMutantProducts = 1e9;
constexpr double kMostMutantBytes = 512e6;
// A fault must leave at most this share of a correct kernel's distance, and half of any rival's.
constexpr double kMostLeftUnexplained = 1.0 / 3;
constexpr double kRivalMargin = 2;

// Makes each expert once.
class RememberedExperts final : public ExpertStore {
 public:
  explicit RememberedExperts(std::shared_ptr<const ExpertStore> source) : source_(std::move(source)) {}
  int64_t count() const override { return source_->count(); }
  TensorTypes types() const override { return source_->types(); }
  TensorMap expert(int64_t local_index) const override {
    const std::scoped_lock lock(mutex_);
    TensorMap& tensors = made_[local_index];
    if (tensors.empty()) tensors = source_->expert(local_index);
    return tensors;
  }

 private:
  std::shared_ptr<const ExpertStore> source_;
  mutable std::mutex mutex_;
  mutable std::map<int64_t, TensorMap> made_;
};

// Returns as many tokens of a layer as the budget allows, with the wrong ones first.
std::vector<int64_t> affordable_tokens(const faulty::Call& call, const std::optional<Mismatch>& mismatch) {
  const LayerSpec& spec = call.layer;
  const double routes = static_cast<double>(spec.top_k) + (spec.shared_scheme ? 1 : 0);
  double most = kMostMutantProducts / (routes * static_cast<double>(spec.hidden) *
                                       static_cast<double>(spec.gemm1_width() + spec.intermediate));
  if (expert_bytes(call.problem) > kMostMutantBytes)
    most = std::min(most, kMostMutantBytes / (routes * byte_size(call.problem.experts->types())));
  most = std::min(most, kMostMutantBytes / 32 / (routes * static_cast<double>(spec.hidden)));

  std::vector<uint8_t> wrong(call.tokens);
  if (mismatch && mismatch->wrong.rank() > 0 && (mismatch->rows || mismatch->wrong.dim(0) == call.tokens)) {
    for (int64_t row = 0; row < mismatch->wrong.dim(0); ++row) {
      const int64_t token = mismatch->rows ? mismatch->rows->at(row) : row;
      if (token < call.tokens && std::ranges::count(mismatch->wrong[row].values<uint8_t>(), 1) > 0)
        wrong[token] = 1;
    }
  }
  std::vector<int64_t> tokens = count_up(call.tokens);
  std::ranges::stable_partition(tokens, [&](int64_t token) { return wrong[token] != 0; });
  tokens.resize(std::min(tokens.size(), static_cast<size_t>(most)));
  std::ranges::sort(tokens);
  return tokens;
}

bool is_affordable(const faulty::Call& call) {
  const Problem& problem = call.problem;
  if (const Tensor router = problem.find("router_weight");
      router && static_cast<double>(router.size()) * static_cast<double>(call.tokens) > kMostMutantProducts)
    return false;
  if (call.is_layer()) return !call.surroundings.tokens->empty();
  const double bytes =
      byte_size(types_of(problem.inputs)) + byte_size(types_of(problem.weights)) + expert_bytes(problem);
  return bytes <= kMostMutantBytes / 32 && (call.op == Op::Layout || call.tokens > 0);
}

using ValueRows = std::vector<std::vector<float>>;

// Gives, for each token and expert, how often it was chosen and with what weight, since the order of slots is
// free.
ValueRows routes_as_rows(const faulty::Call& call, const TensorMap& outputs) {
  const int64_t experts = std::get<RouteSpec>(call.problem.op).experts + call.router->n_shared;
  ValueRows rows(call.tokens, std::vector<float>(2 * experts));
  for (int64_t token = 0; token < call.tokens; ++token) {
    const std::vector<int64_t> ids = to_integers(outputs.at("topk_ids")[token]);
    const std::vector<float> weights = to_floats(outputs.at("topk_weights")[token]);
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      if (ids[slot] < 0 || ids[slot] >= experts) continue;
      rows[token][2 * ids[slot]] += 1 / static_cast<float>(ids.size());
      rows[token][2 * ids[slot] + 1] += weights[slot];
    }
  }
  return rows;
}

// An op's results as rows of numbers in which nearness means something.
ValueRows results_as_rows(const faulty::Call& call, const TensorMap& outputs) {
  if (call.op == Op::Route) return routes_as_rows(call, outputs);
  ValueRows rows;
  if (call.op == Op::Layout) {
    for (const auto& [name, tensor] : outputs) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(tensor.bytes().data());
      rows.emplace_back(bytes, bytes + tensor.bytes().size());
    }
    return rows;
  }
  const Tensor values = call.op == Op::Quantize ? dequantized_results(outputs, call.scheme.activations,
                                                                      call.problem.find("x").dim(1), {})
                                                : outputs.at("out");
  for (int64_t row = 0; row < values.dim(0); ++row) rows.push_back(to_floats(values[row]));
  return rows;
}

// From 0 to 2, relative to the larger of the rows. It is 1 if they are not finite in the same places.
double relative_gap(const std::vector<float>& a, const std::vector<float>& b) {
  std::array<double, 3> squares{};
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::isfinite(a[i]) != std::isfinite(b[i])) return 1;
    if (!std::isfinite(a[i])) continue;
    squares[0] += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
    squares[1] += double{a[i]} * a[i];
    squares[2] += double{b[i]} * b[i];
  }
  return squares[0] == 0 ? 0 : std::sqrt(squares[0] / std::max(squares[1], squares[2]));
}

// How far two correct kernels' rows can lie apart.
double usual_distance(const faulty::Call& call) {
  if (call.op == Op::Layout) return 0;
  if (!call.quantizes()) return 0.02;
  return call.scheme.activations.element->bits == 4 ? 0.3 : 0.1;
}

class FaultComparison {
 public:
  FaultComparison(faulty::Call call, const TensorMap& outputs)
      : call_(std::move(call)),
        actual_(results_as_rows(call_, outputs)),
        plain_(distances(faulty::controls().front())) {}

  const faulty::Fault* culprit() const {
    if (!has_values() || std::ranges::max(plain_) == 0) return nullptr;
    std::vector<std::pair<double, const faulty::Fault*>> suspects{
        {on_worst_rows(plain_) * kMostLeftUnexplained * kRivalMargin, nullptr}};
    for (const faulty::Fault& fault : faulty::all_faults()) {
      if (!fault.repeatable || !fault.applies(call_)) continue;
      const std::vector<double> left = distances(fault);
      if (spares_other_rows(left)) suspects.emplace_back(on_worst_rows(left), &fault);
    }
    std::ranges::stable_sort(suspects, {}, [](const auto& suspect) { return suspect.first; });
    const bool alone = suspects.size() > 1 && suspects[0].first * kRivalMargin < suspects[1].first;
    return alone && suspects[0].first <= usual_distance(call_) ? suspects[0].second : nullptr;
  }

 private:
  std::vector<double> distances(const faulty::Fault& fault) const {
    const ValueRows rows = results_as_rows(call_, faulty::run_kernel(fault, call_));
    std::vector<double> result(rows.size());
    std::ranges::transform(rows, actual_, result.begin(), relative_gap);
    return result;
  }

  // Many faults give nothing but zeros or NaN, and so does a kernel that never ran.
  bool has_values() const {
    return std::ranges::any_of(actual_, [](const std::vector<float>& row) {
      return std::ranges::any_of(row, [](float value) { return value != 0 && std::isfinite(value); });
    });
  }

  // The root mean square over the rows that are most wrong, so that the noise of right ones hides nothing.
  double on_worst_rows(const std::vector<double>& left) const {
    const double threshold = std::ranges::max(plain_) / 4;
    double sum = 0;
    double count = 0;
    for (size_t row = 0; row < left.size(); ++row) {
      if (plain_[row] < threshold) continue;
      sum += left[row] * left[row];
      ++count;
    }
    return std::sqrt(sum / count);
  }

  bool spares_other_rows(const std::vector<double>& left) const {
    return std::ranges::max(left) <= std::ranges::max(plain_) / 2;
  }

  faulty::Call call_;
  ValueRows actual_;
  std::vector<double> plain_;  // each row's distance from a correct kernel's
};

// The backend's quantizers, where it declares them, so that their differences are not left to explain.
void adopt_quantizers(Profile& own, const Profile& declared) {
  if (!declared.x_quant.empty() && declared.x_quant != "none") own.x_quant = declared.x_quant;
  if (!declared.act_quant.empty() && declared.act_quant != "none") own.act_quant = declared.act_quant;
}

}  // namespace

std::optional<KnownFault> known_fault(const Case& test, const Examination& examination, Culprit culprit) {
  const Op op = op_of(test.problem);
  // These two have no rows in which nearness would tell one fault from another.
  if (examination.judgement.status() != Status::Fail || op == Op::Align || op == Op::ActivationQuantize)
    return std::nullopt;
  TensorMap outputs;
  for (const auto& [name, type] : output_types(test.problem)) {
    const Tensor output = outputs[name] = find_tensor(examination.outputs, name);
    if (!output || output.shape() != type.shape) return std::nullopt;
  }
  faulty::Call call(test.problem);
  adopt_quantizers(call.profile, examination.profile);
  if (call.is_layer()) {
    call.surroundings.tokens = affordable_tokens(call, examination.judgement.mismatch);
    call.problem.experts = std::make_shared<RememberedExperts>(call.problem.experts);
    outputs["out"] = outputs["out"].gather(*call.surroundings.tokens);
  }
  if (!is_affordable(call)) return std::nullopt;
  try {
    const faulty::Fault* fault = FaultComparison(std::move(call), outputs).culprit();
    if (fault == nullptr) return std::nullopt;

    const bool names_a_stage = culprit > Culprit::Dispatch && is_steady(culprit);
    if (names_a_stage && fault->culprit != Culprit::Unknown && !includes(culprit, fault->culprit))
      return std::nullopt;
    return KnownFault{std::string(fault->name), std::string(fault->description)};
  } catch (const InputError&) {
    return std::nullopt;  // the declared quantizer may be the very thing that failed
  }
}

}  // namespace moecheck
