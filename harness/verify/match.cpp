#include "harness/verify/match.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "harness/verify/elements.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

using Mismatch = std::optional<std::string>;
constexpr std::string_view kMaskSuffix = "_defined";

// One output, as stored and as computed, of the same shape.
struct Pair {
  std::string name;
  Elements expected;
  Elements actual;

  std::string describe(int64_t index) const {
    return fmt::format("{}{}: expected {}, got {}", printable(name), expected.position(index),
                       expected.describe(index), actual.describe(index));
  }
  // Infinite where just one side is NaN, so that no bound can pass it.
  double distance(int64_t index) const {
    const double stored = expected.value(index);
    const double computed = actual.value(index);
    if (stored == computed || (std::isnan(stored) && std::isnan(computed))) return 0;
    return std::isfinite(stored) && std::isfinite(computed) ? std::fabs(stored - computed) : INFINITY;
  }
  double magnitude(int64_t index) const {
    return std::isfinite(expected.value(index)) ? std::fabs(expected.value(index)) : 0;
  }
};

Pair pair_of(const std::string& name, const Expectation& expected, const TensorMap& actual) {
  const bool coded = (name == "code" || name == "q") && expected.params.has("format");
  const Format* codes = coded ? &find_format(expected.params.text("format")) : nullptr;
  return {name, Elements(expected.outputs.at(name), codes), Elements(actual.at(name), codes)};
}

Mismatch first_wrong(const Pair& pair, const std::function<bool(int64_t)>& agrees) {
  int64_t wrong = 0;
  int64_t first = 0;
  for (int64_t index = 0; index < pair.expected.size(); ++index) {
    if (!agrees(index) && wrong++ == 0) first = index;
  }
  if (wrong == 0) return std::nullopt;
  return fmt::format("{}; {} of {} elements differ", pair.describe(first), wrong, pair.expected.size());
}

// Within `fraction` of the largest expected magnitude, or of `least` if that is larger.
Mismatch within_fraction(const Pair& pair, double fraction, double least) {
  double largest = least;
  for (int64_t index = 0; index < pair.expected.size(); ++index)
    largest = std::max(largest, pair.magnitude(index));
  const double bound = fraction * largest;
  const Mismatch wrong = first_wrong(pair, [&](int64_t index) { return pair.distance(index) <= bound; });
  return wrong ? Mismatch(fmt::format("{} by more than {:.3g}", *wrong, bound)) : wrong;
}

bool is_mask(const std::string& name, const TensorMap& outputs) {
  return name.ends_with(kMaskSuffix) && outputs.contains(name.substr(0, name.size() - kMaskSuffix.size()));
}

Tensor mask_of(const std::string& name, const TensorMap& outputs) {
  return find_tensor(outputs, name + std::string(kMaskSuffix));
}

// The outputs that a rule compares.
std::vector<std::string> all_outputs(const Expectation& expected) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : expected.outputs) {
    if (!is_mask(name, expected.outputs)) names.push_back(name);
  }
  return names;
}
std::vector<std::string> no_outputs(const Expectation& /*expected*/) { return {}; }
std::vector<std::string> named_output(const Expectation& expected) { return {expected.match.text("tensor")}; }
std::vector<std::string> routing_outputs(const Expectation& /*expected*/) {
  return {"topk_ids", "topk_weights"};
}
std::vector<std::string> checkpoint_outputs(const Expectation& expected) {
  if (!expected.outputs.contains("topk_ids")) return {"output_f32"};
  return {"topk_ids", "topk_weights", "output_f32"};
}

Mismatch match_bits(const Expectation& expected, const TensorMap& actual) {
  const bool any_nan = expected.match.has("nan");
  std::vector<std::string> mismatches;
  for (const std::string& name : all_outputs(expected)) {
    const Tensor& stored = expected.outputs.at(name);
    if (stored == actual.at(name)) continue;
    if (stored.dtype() != actual.at(name).dtype()) {
      return fmt::format("{}: expected {}, got {}", printable(name), to_string(stored.dtype()),
                         to_string(actual.at(name).dtype()));
    }
    const Pair pair = pair_of(name, expected, actual);
    const Tensor mask = mask_of(name, expected.outputs);
    const Mismatch wrong = first_wrong(pair, [&](int64_t index) {
      if (pair.expected.bits(index) == pair.actual.bits(index)) return true;
      if (mask && mask.bytes()[index] == std::byte{0}) return true;
      return any_nan && std::isnan(pair.expected.value(index)) && std::isnan(pair.actual.value(index));
    });
    if (wrong) mismatches.push_back(*wrong);
  }
  return mismatches.empty() ? Mismatch() : join(mismatches, "\n");
}

Mismatch match_refusal(const Expectation& /*expected*/, const TensorMap& /*actual*/) {
  return "the reference accepts this input, and must refuse it";
}

// Each row in ascending order of id, its weights along.
TensorMap sorted_by_id(TensorMap routing) {
  const Elements ids(routing.at("topk_ids"));
  const int64_t slots = routing.at("topk_ids").dim(-1);
  std::vector<int64_t> order = count_up(ids.size());
  std::ranges::sort(order, {},
                    [&](int64_t index) { return std::tuple(index / slots, ids.value(index), index); });
  for (const char* name : {"topk_ids", "topk_weights"}) {
    Tensor& tensor = routing.at(name);
    tensor = tensor.reshaped({ids.size()}).gather(order).reshaped(tensor.shape());
  }
  return routing;
}

Mismatch match_ids(const Expectation& expected, const TensorMap& actual) {
  const Pair ids = pair_of("topk_ids", expected, actual);
  return first_wrong(ids, [&](int64_t index) { return ids.distance(index) == 0; });
}

Mismatch match_route(const Expectation& expected, const TensorMap& actual) {
  const TensorMap routing = expected.params.flag("ordered", true) ? actual : sorted_by_id(actual);
  if (Mismatch wrong = match_ids(expected, routing)) return wrong;
  const double rtol = expected.match.real("rtol", 0);
  const double steps = expected.match.real("bf16_steps", 0);
  const Pair weights = pair_of("topk_weights", expected, routing);
  return first_wrong(weights, [&](int64_t index) {
    const double magnitude = weights.magnitude(index);
    return weights.distance(index) <= std::max(rtol * magnitude, steps * ulp(kBf16, magnitude));
  });
}

Mismatch match_rel_l2(const Expectation& expected, const TensorMap& actual) {
  const Pair pair = pair_of(expected.match.text("tensor"), expected, actual);
  double error = 0;
  double norm = 0;
  int64_t worst = 0;
  for (int64_t index = 0; index < pair.expected.size(); ++index) {
    error += pair.distance(index) * pair.distance(index);
    norm += pair.magnitude(index) * pair.magnitude(index);
    if (pair.distance(index) > pair.distance(worst)) worst = index;
  }
  const double distance = error == 0 ? 0 : std::sqrt(error / norm);
  const double limit = expected.match.real("limit");
  if (distance <= limit) return std::nullopt;
  return fmt::format("the relative L2 distance is {:.3g}, and the limit {:.3g}; farthest is {}", distance,
                     limit, pair.describe(worst));
}

Mismatch match_checkpoint(const Expectation& expected, const TensorMap& actual) {
  const TensorMap sorted = sorted_by_id(actual);
  const double limit = expected.match.real("limit");
  if (expected.outputs.contains("topk_ids")) {
    if (Mismatch wrong = match_ids(expected, sorted)) return wrong;
    if (Mismatch wrong = within_fraction(pair_of("topk_weights", expected, sorted), limit, 1)) return wrong;
  }
  return within_fraction(pair_of("output_f32", expected, sorted), limit, 0);
}

struct Rule {
  std::string_view name;
  std::vector<std::string> keys;
  std::vector<std::string> (*compared)(const Expectation&);
  Mismatch (*match)(const Expectation&, const TensorMap&);
};

const Rule& rule_of(const Expectation& expected) {
  static const std::vector<Rule> rules{
      {"bits", {"rule", "nan"}, all_outputs, match_bits},
      {"refused", {"rule"}, no_outputs, match_refusal},
      {"route", {"rule", "rtol", "bf16_steps"}, routing_outputs, match_route},
      {"rel_l2", {"rule", "tensor", "limit"}, named_output, match_rel_l2},
      {"checkpoint", {"rule", "limit"}, checkpoint_outputs, match_checkpoint},
  };
  return find_by_name(rules, expected.match.text("rule"), "match rule");
}

int64_t compared_elements(const std::string& name, const TensorMap& outputs) {
  const Tensor tensor = find_tensor(outputs, name);
  if (!tensor) refuse("its rule compares '{}', which is not one of its outputs", printable(name));
  const Tensor mask = mask_of(name, outputs);
  if (!mask) return tensor.size();
  if (mask.shape() != tensor.shape() || byte_width(mask.dtype()) != 1) {
    refuse("the mask of '{}' must be U8{}", printable(name), to_string(tensor.shape()));
  }
  return mask.size() - std::ranges::count(mask.bytes(), std::byte{0});
}

}  // namespace

bool expects_refusal(const Expectation& expected) { return rule_of(expected).match == match_refusal; }

void check_expectation(const Expectation& expected) {
  const Rule& rule = rule_of(expected);
  expected.match.allow_only(rule.keys, "match key");
  if (expected.match.text("nan", "any") != "any") refuse("the match key 'nan' can only be \"any\"");
  for (const char* key : {"limit", "rtol", "bf16_steps"}) {
    const double limit = expected.match.real(key, 0);
    if (!std::isfinite(limit) || limit < 0) refuse("the match key '{}' must be finite and not negative", key);
  }
  int64_t elements = 0;
  for (const std::string& name : rule.compared(expected))
    elements += compared_elements(name, expected.outputs);
  if (elements == 0 && !expects_refusal(expected))
    refuse("it holds no expected element, so nothing can be checked");
}

std::optional<std::string> find_mismatch(const Expectation& expected, const TensorMap& actual) {
  check_expectation(expected);
  const Rule& rule = rule_of(expected);
  for (const std::string& name : rule.compared(expected)) {
    const Tensor computed = find_tensor(actual, name);
    if (!computed) return fmt::format("{}: the reference gives no such output", printable(name));
    if (const Shape& shape = expected.outputs.at(name).shape(); shape != computed.shape()) {
      return fmt::format("{}: expected the shape {}, got {}", printable(name), to_string(shape),
                         to_string(computed.shape()));
    }
  }
  return rule.match(expected, actual);
}

}  // namespace moecheck
