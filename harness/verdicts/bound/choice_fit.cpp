#include "harness/verdicts/bound/choice_fit.h"

#include <tuple>

#include "harness/verdicts/bound/quantizer_interval.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

using Plan = std::vector<ExpertRoutes>;

constexpr size_t kTokensPerScan = 1024;

// Too few experts to fill the threads each get all of them instead.
void for_each_expert(int64_t count, const std::function<void(int64_t)>& body) {
  if (count >= thread_count()) return parallel_for(count, body);
  for (int64_t i = 0; i < count; ++i) body(i);
}

// The index of the first of `classes` that is `same`, after adding `value` if none is.
template <typename T, typename Same>
size_t find_or_add(std::vector<T>& classes, const T& value, const Same& same) {
  const auto index = static_cast<size_t>(std::ranges::find_if(classes, same) - classes.begin());
  if (index == classes.size()) classes.push_back(value);
  return index;
}

// The largest magnitude of h, by scale_group().
using ActAmax = std::vector<Interval>;

class ChoiceFitter {
 public:
  ChoiceFitter(const BoundedLayer& layer, std::span<const int64_t> tokens, int draw_count)
      : layer_(layer), tokens_(tokens), plan_(layer.plan(tokens)), draw_count_(draw_count) {}

  std::vector<ChoiceFit> run(const std::vector<QuantizerChoice>& choices) {
    std::vector<size_t> input_of = sort_inputs(choices);
    split_by_gemm1_quant(choices, input_of);
    // Without anything to decide, each expert's h is made when it is needed, and need not be kept.
    hidden_.resize(plan_.size());
    if (choices.size() > 1 || layer_.needs_act_amax()) hidden_ = first_halves(plan_);
    measure_act();
    sort_outputs(choices, input_of);
    std::vector<EnvelopeSum> sums;
    sums.reserve(outputs_.size());
    while (sums.size() < outputs_.size()) sums.emplace_back(layer_, tokens_, draw_count_);
    add_second_halves(sums);
    return test(sums);
  }

 private:
  // Choices that give the same h and quantize it alike.
  struct Output {
    size_t input;
    std::vector<QuantizerChoice> choices;
  };

  std::vector<size_t> sort_inputs(const std::vector<QuantizerChoice>& choices);
  void split_by_gemm1_quant(const std::vector<QuantizerChoice>& choices, std::vector<size_t>& input_of);
  std::vector<std::vector<HiddenRows>> first_halves(const Plan& plan, bool keep_z = false) const;
  void measure_act();
  void add_act_amax(const Plan& plan, const std::vector<std::vector<HiddenRows>>& hidden);
  SecondInput second_input(size_t entry, size_t input, const QuantizerChoice& choice) const;
  void sort_outputs(const std::vector<QuantizerChoice>& choices, const std::vector<size_t>& input_of);
  void add_second_halves(std::vector<EnvelopeSum>& sums);
  std::vector<ChoiceFit> test(std::vector<EnvelopeSum>& sums) const;

  const BoundedLayer& layer_;
  std::span<const int64_t> tokens_;
  const Plan plan_;
  const int draw_count_;
  std::vector<QuantizerChoice> inputs_;          // one for each way of quantizing x and GEMM1's output
  std::vector<std::vector<HiddenRows>> hidden_;  // [entry of the plan][input]
  std::vector<ActAmax> act_amax_;                // [input]
  std::vector<Output> outputs_;
};

std::vector<size_t> ChoiceFitter::sort_inputs(const std::vector<QuantizerChoice>& choices) {
  std::map<std::tuple<std::string, bool, std::string>, size_t> known;
  std::vector<size_t> input_of;
  for (const QuantizerChoice& choice : choices) {
    const auto [entry, added] =
        known.try_emplace({choice.x_quant, choice.weight_rounded, choice.shared_quant});
    const auto same = [&](const QuantizerChoice& other) {
      return other.weight_rounded == choice.weight_rounded &&
             std::ranges::all_of(plan_, [&](const ExpertRoutes& routes) {
               const InputQuantizer a = layer_.x_quantizer(routes, other);
               const InputQuantizer b = layer_.x_quantizer(routes, choice);
               if (a.variant == b.variant) return true;
               const std::vector<Interval> x = layer_.inputs(routes, choice);
               return same_grid(a, b, layer_.input_amax(routes, choice), std::ssize(x) / routes.size(), x);
             });
    };
    if (added) entry->second = find_or_add(inputs_, choice, same);
    input_of.push_back(entry->second);
  }
  return input_of;
}

// Only GEMM1's output shows which of its quantizers differ on this data.
void ChoiceFitter::split_by_gemm1_quant(const std::vector<QuantizerChoice>& choices,
                                        std::vector<size_t>& input_of) {
  if (std::ranges::count(choices, choices.front().gemm1_quant, &QuantizerChoice::gemm1_quant) ==
      std::ssize(choices))
    return;
  const std::vector<std::vector<HiddenRows>> hidden = first_halves(plan_, true);
  using Part = std::pair<size_t, QuantizerChoice>;  // of the input with that index
  std::vector<Part> parts;
  std::map<std::pair<size_t, std::string>, size_t> known;
  for (size_t i = 0; i < choices.size(); ++i) {
    const size_t input = input_of[i];
    const auto same = [&](const Part& other) {
      if (other.first != input) return false;
      const InputQuantizer a = layer_.gemm1_quantizer(other.second).value();
      const InputQuantizer b = layer_.gemm1_quantizer(choices[i]).value();
      for (size_t entry = 0; entry < plan_.size(); ++entry) {
        const std::vector<Interval>& z = hidden[entry][input].z;
        if (!same_grid(a, b, {}, std::ssize(z) / plan_[entry].size(), z)) return false;
      }
      return true;
    };
    const auto [entry, added] = known.try_emplace({input, choices[i].gemm1_quant});
    if (added) entry->second = find_or_add(parts, Part{input, choices[i]}, same);
    input_of[i] = entry->second;
  }
  inputs_.clear();
  for (Part& part : parts) inputs_.push_back(std::move(part.second));
}

std::vector<std::vector<HiddenRows>> ChoiceFitter::first_halves(const Plan& plan, bool keep_z) const {
  std::vector<std::vector<HiddenRows>> hidden(plan.size());
  for_each_expert(std::ssize(plan),
                  [&](int64_t entry) { hidden[entry] = bound_hidden(layer_, plan[entry], inputs_, keep_z); });
  return hidden;
}

// Tokens that are not compared count too.
void ChoiceFitter::measure_act() {
  act_amax_.assign(inputs_.size(), ActAmax(scale_groups(layer_.spec)));
  if (!layer_.needs_act_amax()) return;
  add_act_amax(plan_, hidden_);
  std::vector<int64_t> others;
  for (int64_t token = 0; token < layer_.x.dim(0); ++token) {
    if (!std::ranges::binary_search(tokens_, token)) others.push_back(token);
  }
  for (size_t first = 0; first < others.size(); first += kTokensPerScan) {
    const Plan plan =
        layer_.plan(std::span(others).subspan(first, std::min(kTokensPerScan, others.size() - first)));
    add_act_amax(plan, first_halves(plan));
  }
}

void ChoiceFitter::add_act_amax(const Plan& plan, const std::vector<std::vector<HiddenRows>>& hidden) {
  for (size_t entry = 0; entry < plan.size(); ++entry) {
    for (size_t input = 0; input < inputs_.size(); ++input) {
      const HiddenRows& rows = hidden[entry][input];
      Interval& amax = act_amax_[input].at(scale_group(layer_.spec, plan[entry]));
      amax = larger_of(amax, largest_magnitude(rows.h));
      if (std::ranges::count(rows.unbounded, 1) > 0) amax.high = kUnbounded;
    }
  }
}

SecondInput ChoiceFitter::second_input(size_t entry, size_t input, const QuantizerChoice& choice) const {
  const ExpertRoutes& routes = plan_[entry];
  return {hidden_[entry][input], layer_.act_quantizer(routes, choice),
          act_amax_[input].at(scale_group(layer_.spec, routes))};
}

void ChoiceFitter::sort_outputs(const std::vector<QuantizerChoice>& choices,
                                const std::vector<size_t>& input_of) {
  std::map<std::tuple<size_t, std::string, std::string>, size_t> known;
  for (size_t i = 0; i < choices.size(); ++i) {
    const size_t input = input_of[i];
    const auto same = [&](const Output& other) {
      if (other.input != input) return false;
      for (size_t entry = 0; entry < plan_.size(); ++entry) {
        const SecondInput second = second_input(entry, input, other.choices.front());
        if (!same_grid(second.quantizer, layer_.act_quantizer(plan_[entry], choices[i]), second.tensor_amax,
                       second.hidden.width, second.hidden.h)) {
          return false;
        }
      }
      return true;
    };
    const auto [entry, added] = known.try_emplace({input, choices[i].act_quant, choices[i].shared_quant});
    if (added) entry->second = find_or_add(outputs_, Output{input}, same);
    outputs_[entry->second].choices.push_back(choices[i]);
  }
}

// A few experts at a time, added in the plan's order, so that the thread count changes no bit.
void ChoiceFitter::add_second_halves(std::vector<EnvelopeSum>& sums) {
  const size_t wave = thread_count() == 1 ? 1 : 4 * static_cast<size_t>(thread_count());
  for (size_t first = 0; first < plan_.size(); first += wave) {
    std::vector<std::vector<UncertainRows>> results(std::min(wave, plan_.size() - first));
    for_each_expert(std::ssize(results), [&](int64_t i) {
      std::vector<HiddenRows>& hidden = hidden_[first + i];
      if (hidden.empty()) hidden = bound_hidden(layer_, plan_[first + i], inputs_);
      std::vector<SecondInput> inputs;
      inputs.reserve(outputs_.size());
      for (const Output& output : outputs_)
        inputs.push_back(second_input(first + i, output.input, output.choices.front()));
      results[i] = bound_routes(layer_, plan_[first + i], inputs, draw_count_);
      hidden.clear();
    });
    for (size_t i = 0; i < results.size(); ++i) {
      for (size_t output = 0; output < sums.size(); ++output)
        sums[output].add(plan_[first + i], results[i][output]);
    }
  }
}

std::vector<ChoiceFit> ChoiceFitter::test(std::vector<EnvelopeSum>& sums) const {
  const std::vector<float> actual =
      to_floats(require_tensor(layer_.submission.outputs, "out").gather(tokens_));
  std::vector<int64_t> token_of_row;
  for (const int64_t token : tokens_) {
    token_of_row.insert(token_of_row.end(), layer_.spec.unsummed ? layer_.spec.top_k : 1, token);
  }
  std::vector<ChoiceFit> results;
  for (size_t output = 0; output < sums.size(); ++output) {
    const Envelope envelope = std::move(sums[output]).finish();
    std::vector<float> expected(actual.size());
    const int64_t width = envelope.rows.width;
    parallel_rows(std::ssize(token_of_row), width, [&](int64_t row) {
      std::ranges::transform(envelope.rows[row], &expected[row * width], [](const Uncertain& y) {
        return std::isfinite(y.slack) ? static_cast<float>(y.value) : std::numeric_limits<float>::quiet_NaN();
      });
    });
    results.push_back({test_against(layer_, envelope, actual, token_of_row), std::move(expected),
                       outputs_[output].choices});
  }
  return results;
}

}  // namespace

std::vector<ChoiceFit> fit_choices(const BoundedLayer& layer, std::span<const int64_t> tokens,
                                   const std::vector<QuantizerChoice>& choices, int draw_count) {
  return ChoiceFitter(layer, tokens, draw_count).run(choices);
}

}  // namespace moecheck
