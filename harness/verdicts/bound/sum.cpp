#include "harness/verdicts/bound/sum.h"

#include "reference/core/parallel.h"
#include "reference/formats/convert.h"

namespace moecheck {
EnvelopeSum::EnvelopeSum(const BoundedLayer& layer, std::span<const int64_t> tokens, int draw_count)
    : layer_(layer), tokens_(tokens) {
  const int64_t rows = std::ssize(tokens) * (layer.spec.unsummed ? layer.spec.top_k : 1);
  envelope_.rows = {rows, layer.spec.hidden, draw_count};
  envelope_.contributions.resize(rows);
}

void EnvelopeSum::add(const ExpertRoutes& routes, const UncertainRows& results) {
  if (layer_.is_separate(routes) && !layer_.steps.after_sum.empty()) {
    added_last_.emplace_back(routes, results);
  } else {
    add_to_sums(routes, results);
  }
}

void EnvelopeSum::add_to_sums(const ExpertRoutes& routes, const UncertainRows& results) {
  UncertainRows& sums = envelope_.rows;
  const auto row_of = [&](int64_t route) {
    const int64_t token = std::ranges::lower_bound(tokens_, routes.tokens[route]) - tokens_.begin();
    return layer_.spec.unsummed ? token * layer_.spec.top_k + routes.slots[route] : token;
  };
  const auto add_route = [&](int64_t route, int64_t row) {
    Contribution contribution{routes.id,
                              std::vector<float>(sums.width),
                              routes.local,
                              {results.moves[route].begin(), results.moves[route].end()},
                              results.code_errors.empty() ? 0 : results.code_errors[route]};
    for (int64_t col = 0; col < sums.width; ++col) {
      const Uncertain& y = results[route][col];
      Uncertain& sum = sums[row][col];
      sum = {sum.value + y.value, sum.variance + y.variance, sum.slack + y.slack, sum.lean + y.lean,
             sum.carried + y.carried};
      contribution.values[col] = static_cast<float>(y.value);
    }
    envelope_.contributions[row].push_back(std::move(contribution));
    add_rows(results.draws, route * sums.draw_count, sums.draws, row * sums.draw_count, sums.draw_count);
  };
  // A token may name an expert twice, so each row belongs to one task, which adds its routes in order.
  constexpr int64_t kValuesOfATask = 4096;
  const int64_t tasks =
      std::min<int64_t>(routes.size() * sums.width / kValuesOfATask + 1, 2 * int64_t{thread_count()});
  parallel_for(tasks, [&](int64_t task) {
    for (int64_t route = 0; route < routes.size(); ++route) {
      if (const int64_t row = row_of(route); row % tasks == task) add_route(route, row);
    }
  });
}

// A kernel may round each product. The sum of those that vLLM rounds counts as one of the adds.
void EnvelopeSum::add_zero_experts() {
  const ExpertRoutes routes = zero_routes(layer_.spec, layer_.routing, tokens_);
  UncertainRows results(routes.size(), layer_.spec.hidden, envelope_.rows.draw_count);
  results.moves = FloatRows(routes.size(), 0);
  for (int64_t route = 0; route < routes.size(); ++route) {
    const std::vector<float> x = to_floats(layer_.x[routes.tokens[route]]);
    const Interval weight = layer_.weight(routes, route);
    ErrorSources roundings(results.width);
    for (int64_t col = 0; col < results.width; ++col) {
      Uncertain y{.value = double{x[col]} * weight.mid, .slack = double{std::fabs(x[col])} * weight.radius()};
      const double variance = rounding_variance(layer_.dtype, Rounds::Maybe, y);
      const bool finite = std::isfinite(y.value + y.slack);
      results[route][col] = finite ? y : Uncertain{.slack = kUnbounded};
      if (finite)
        roundings.set(col, static_cast<float>(std::copysign(std::sqrt(variance), y.value)),
                      draw_key(x[col], 4));
    }
    roundings.add_draws(results.draw_count, results.draws, route * results.draw_count);
  }
  add_to_sums(routes, results);
}

Envelope EnvelopeSum::finish() && {
  if (layer_.spec.zero_experts > 0) add_zero_experts();
  if (layer_.steps.after_sum.empty()) {
    finish_rows(Sum::Whole);
  } else {
    finish_rows(Sum::OfRoutes);
    bound_token_steps(layer_, layer_.steps.after_sum, envelope_);
    for (const auto& [routes, results] : added_last_) add_to_sums(routes, results);
    finish_rows(Sum::AfterSteps);
  }
  return std::move(envelope_);
}

void EnvelopeSum::finish_rows(Sum sum) {
  parallel_for(std::ssize(envelope_.contributions), [&](int64_t row) { finish_row(row, sum); });
}

// One for each rank that can have a term. Where the rounding is open, adds in the dtype allow for them
// already.
int64_t EnvelopeSum::rank_roundings(int64_t terms, bool adds_in_dtype) const {
  const Rounds rounds = rounds_at(layer_.profile, RoundingPoint::Rank);
  if (!layer_.spec.collective || rounds == Rounds::Never || (rounds == Rounds::Maybe && adds_in_dtype))
    return 0;
  return std::min(terms, layer_.spec.collective->ranks);
}

// The roundings to dtype that a sum may take besides that of `out`.
int64_t EnvelopeSum::inner_roundings(Sum sum, int64_t terms) const {
  const Profile& profile = layer_.profile;
  const bool in_dtype = may_add_in_dtype(profile);
  // No profile says in what the results of zero experts are added.
  const int64_t by_ranks =
      sum == Sum::AfterSteps || (sum == Sum::Whole && terms == 1) ? 0 : rank_roundings(terms, in_dtype);
  if (layer_.spec.zero_experts > 0) return std::max(terms - 1, by_ranks);
  if (in_dtype && sum != Sum::AfterSteps) return std::max(sum == Sum::Whole ? terms - 1 : terms, by_ranks);
  const bool adds_shared = sum == Sum::Whole
                               ? layer_.spec.shared_scheme && !layer_.spec.shared_fused && terms > 1
                               : sum == Sum::AfterSteps && !added_last_.empty();
  return by_ranks +
         (adds_shared && (in_dtype || rounds_at(profile, RoundingPoint::Routed) != Rounds::Never) ? 1 : 0);
}

void EnvelopeSum::finish_row(int64_t row, Sum kind) {
  const std::vector<Contribution>& terms = envelope_.contributions[row];
  if (terms.empty() && kind != Sum::AfterSteps) return;
  UncertainRows& sums = envelope_.rows;
  const auto roundings = static_cast<double>(inner_roundings(kind, std::ssize(terms)));
  const Grid& dtype = layer_.dtype;
  ErrorSources adds(sums.width);
  for (int64_t col = 0; col < sums.width; ++col) {
    Uncertain& sum = sums[row][col];
    double magnitudes = 0;
    for (const Contribution& term : terms) magnitudes += std::fabs(term.values[col]);
    // In any order, no partial sum is larger than that of all the terms of one sign.
    const double partial = (magnitudes + std::fabs(sum.value)) / 2;
    const double deviation = std::sqrt(sum.variance);
    const double largest = (roundings > 0 ? partial : std::fabs(sum.value)) + 8 * deviation + sum.slack;
    if (!(largest < dtype.largest())) {
      sum = {.slack = kUnbounded};
      continue;
    }
    const double half_step = dtype.half_step(static_cast<float>(partial + deviation));
    const double variance = roundings * half_step * half_step / 3;
    sum.variance += variance;
    sum.slack += kFewUlps * magnitudes;
    if (kind != Sum::OfRoutes)
      sum.slack += dtype.half_step(static_cast<float>(std::fabs(sum.value) + sum.slack + deviation));
    adds.set(col, static_cast<float>(std::copysign(std::sqrt(variance), sum.value)),
             draw_key(static_cast<float>(sum.value), 2));
  }
  adds.add_draws(sums.draw_count, sums.draws, row * sums.draw_count);
}

}  // namespace moecheck
