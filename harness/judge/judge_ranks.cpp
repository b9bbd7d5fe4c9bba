#include "harness/judge/judge_ranks.h"

#include <algorithm>

#include "cases/rank_split.h"
#include "harness/judge/judge.h"
#include "harness/ranks/merge.h"

namespace moecheck {
namespace {

// Renumbers a rank's failure, so that its tokens count as in the whole case.
Judgement as_failure_of_the_whole(Judgement failure, TokenRange range) {
  if (!failure.mismatch) return failure;
  Mismatch& mismatch = *failure.mismatch;
  if (!mismatch.rows && mismatch.wrong.rank() >= 2 && mismatch.wrong.dim(0) == range.size()) {
    mismatch.rows = count_up(range.size());
  }
  if (mismatch.rows) {
    for (int64_t& row : *mismatch.rows) row += range.begin;
  }
  return failure;
}

// Judges one rank, with its tokens numbered from 0.
Judgement judge_rank(const Case& whole, int64_t rank, const TensorMap& outputs, const Profile& profile,
                     const std::string& arch) {
  const TokenRange range = token_ranges(whole.problem)[rank];
  if (layer_spec(whole.problem).rank_scales() == RankScales::None || range.size() == 0)
    return judge(judged_on_rank(whole, rank), outputs_of_rank(whole.problem, outputs, rank), profile, arch);
  // The other ranks' tokens take part in the scales.
  std::vector<int64_t> tokens(range.size());
  std::iota(tokens.begin(), tokens.end(), range.begin);
  Judgement judgement = judge(whole, outputs, profile, arch, tokens);
  if (judgement.mismatch && judgement.mismatch->rows) {
    for (int64_t& row : *judgement.mismatch->rows) row -= range.begin;
  }
  Failure* failure = judgement.outcome.failure();
  auto* test = failure != nullptr ? std::get_if<cause::FailedTest>(&failure->cause) : nullptr;
  if (test != nullptr && test->token) *test->token -= range.begin;
  return judgement;
}

void add_passed_rank(Judgement& whole, const Judgement& rank) {
  const Evidence own = rank.outcome.evidence();
  const Evidence so_far = whole.outcome.evidence();
  const Evidence evidence{so_far.rows + own.rows, so_far.elements + own.elements,
                          std::max(so_far.bound_width, own.bound_width)};
  whole.outcome = whole.outcome.with_evidence(evidence);
  whole.bound_used = std::max(whole.bound_used, rank.bound_used);
  if (whole.fitting_quantizers.empty()) {
    whole.fitting_quantizers = rank.fitting_quantizers;
  } else if (!rank.fitting_quantizers.empty()) {
    keep_common(whole.fitting_quantizers, rank.fitting_quantizers);
    if (!whole.fitting_quantizers.empty()) return;
    whole.outcome = Failed{{.kind = FailureKind::MixedQuantizers,
                            .cause = cause::MixedQuantizers{},
                            .verdict = Verdict::Bounded},
                           evidence};
  }
}

Judgement judgement_of_the_whole(const std::vector<Judgement>& ranks, const std::vector<TokenRange>& ranges) {
  const auto failed = std::ranges::find(ranks, Status::Fail, &Judgement::status);
  if (failed != ranks.end()) return as_failure_of_the_whole(*failed, ranges[failed - ranks.begin()]);
  std::optional<Judgement> passed;
  for (const Judgement& rank : ranks) {
    if (!rank.outcome.is_proof()) continue;
    if (passed) {
      add_passed_rank(*passed, rank);
    } else {
      passed = rank;
    }
  }
  // A rank without tokens proves nothing where others had some.
  return passed.value_or(ranks[std::ranges::max_element(ranges, {}, &TokenRange::size) - ranges.begin()]);
}

}  // namespace

Judgement judge_ranks(const Case& whole, const TensorMap& outputs, const Profile& profile,
                      const std::string& arch) {
  std::vector<Judgement> ranks(rank_count(whole.problem));
  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank)
    ranks[rank] = judge_rank(whole, rank, outputs, profile, arch);
  Judgement judgement = judgement_of_the_whole(ranks, token_ranges(whole.problem));
  judgement.ranks = std::move(ranks);
  return judgement;
}

}  // namespace moecheck
