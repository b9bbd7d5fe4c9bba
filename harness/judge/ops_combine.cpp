// judge_combine() of ops.h.
#include "harness/judge/elements.h"
#include "harness/judge/ops.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/lattice/arithmetic.h"
#include "reference/core/parallel.h"
#include "reference/exchange/steps.h"
#include "reference/formats/convert.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// The worst case over every order of the adds, before `out` is rounded.
Interval legal_sum(std::span<const Interval> terms, const Format& dtype, bool adds_in_dtype) {
  double low = 0;
  double mid = 0;
  double high = 0;
  Tally tally;
  bool are_points = true;
  for (const Interval& term : terms) {
    low += term.low;
    mid += term.mid;
    high += term.high;
    tally.add(std::copysign(term.largest(), term.mid), 0);
    are_points = are_points && term.low == term.high;
  }
  const Interval sum{static_cast<float>(low), static_cast<float>(mid), static_cast<float>(high)};
  if (terms.empty() || (are_points && tally.fits({&dtype, dtype.mantissa_bits + 1}))) return sum;
  const auto adds = static_cast<float>(terms.size() - 1);
  const Grid grid(adds_in_dtype ? dtype : kF32);
  // No partial sum passes that of the terms of one sign, but for the errors of the adds before it.
  const float partial = std::max(tally.positive, tally.negative) * (1 + adds * grid.relative_half_step());
  if (!(partial < grid.largest())) return sum.widened(kUnbounded);
  return sum.widened(adds * grid.half_step(partial) + kFewUlps * tally.mass());
}

}  // namespace

Judgement judge_combine(const Submission& submission) {
  const Problem& problem = submission.test_case.problem;
  const Profile& profile = submission.profile;
  if (is_complete(profile, problem)) return judge_bits(submission);

  const auto& spec = std::get<CombineSpec>(problem.op);
  const Grid dtype(*spec.dtype);
  const Tensor y = problem.find("y");
  const Tensor ids = local_ids(problem, spec.experts);
  const int64_t hidden = y.dim(2);
  std::vector<Interval> legal(y.dim(0) * hidden);
  parallel_for(y.dim(0), [&](int64_t token) {
    const std::vector<float> rows = to_floats(y[token]);
    const std::vector<float> weights = to_floats(problem.find("topk_weights")[token]);
    const std::vector<int64_t> experts = to_integers(ids[token]);
    std::vector<Interval> terms;
    for (int64_t col = 0; col < hidden; ++col) {
      terms.clear();
      for (int64_t slot = 0; slot < y.dim(1); ++slot) {
        if (experts[slot] < 0) continue;
        const Interval weight =
            dtype.round(Interval::point(weights[slot]), rounds_at(profile, RoundingPoint::Weight));
        terms.push_back(dtype.round(weight * Interval::point(rows[slot * hidden + col]),
                                    rounds_at(profile, RoundingPoint::Weighted)));
      }
      legal[token * hidden + col] = legal_sum(terms, *spec.dtype, may_add_in_dtype(profile));
    }
  });
  const std::optional<double> width = width_of_norm(legal);
  Judgement judgement =
      judge_intervals("out", require_tensor(submission.outputs, "out"), legal, width, dtype, Rounds::Always);
  if (judgement.status() != Status::Pass || width != 0) return judgement;
  return passed(Verdict::Lattice, {y.dim(0), std::ssize(legal)});
}

}  // namespace moecheck
