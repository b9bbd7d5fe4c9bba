#include "harness/diagnose/rank_results.h"

#include <algorithm>
#include <set>

#include "cases/rank_split.h"
#include "harness/diagnose/diagnosis.h"
#include "harness/diagnose/dispatch_pattern.h"
#include "harness/diagnose/wrong_elements.h"
#include "reports/place_text.h"

namespace moecheck {
namespace {

// The ranks that hold the rows that a property found wrong.
std::set<int64_t> ranks_in_breach(const Breach& breach) {
  std::set<int64_t> ranks;
  if (!breach.mismatch) return ranks;
  const WrongElements wrong(breach.test.problem, breach.outputs, *breach.mismatch);
  const std::vector<TokenRange> ranges = token_ranges(breach.test.problem);
  for (int64_t rank = 0; rank < std::ssize(ranges) && wrong.by_token(); ++rank) {
    if (std::ranges::any_of(wrong.tokens(), [&](int64_t token) { return ranges[rank].holds(token); }))
      ranks.insert(rank);
  }
  return ranks;
}

class ResultSplitter {
 public:
  ResultSplitter(const Case& whole, const Examination& examination, const FailureOrigin& origin)
      : whole_(whole), examination_(examination), origin_(origin) {
    const Failure* failure = examination.result.failure();
    const std::vector<Judgement>& judged = examination.judgement.ranks;
    by_verdict_ = !judged.empty() &&
                  (failure == nullptr || std::ranges::count(judged, Status::Fail, &Judgement::status) > 0);
    if (by_verdict_ || failure == nullptr) return;
    if (failure->rank) {
      for (const auto& [rank, own] : origin.culprits) culprits_.insert(rank);
    } else if (examination.breach) {
      culprits_ = ranks_in_breach(*examination.breach);
    }
  }

  Result result_of(int64_t rank) const {
    Result result = examination_.result;
    result.case_line = line_with_rank(whole_, rank);
    result.rows = token_ranges(whole_.problem)[rank].size();
    if (examination_.outputs.contains("out") && !result.output_hash.empty())
      result.output_hash =
          output_hash(whole_.problem, outputs_of_rank(whole_.problem, examination_.outputs, rank));
    const Evidence evidence = evidence_of(rank, result.rows);
    result.outcome = result.outcome.with_evidence(evidence);
    if (by_verdict_) {
      apply_verdict(result, rank);
    } else if (!culprits_.empty() && !culprits_.contains(rank)) {
      result.outcome = Skipped{"the call failed on " + set_text("rank", index_set(culprits_)), evidence};
    } else if (Failure* failure = result.outcome.failure(); failure != nullptr && failure->rank &&
                                                            failure->rank != rank &&
                                                            origin_.culprits.contains(rank)) {
      *failure = in_place_of(*failure, origin_.culprits.at(rank));
    }
    // A rank without tokens says nothing of the quantizer.
    if (result.quantizers.empty()) result.open_fit.reset();
    return result;
  }

 private:
  Evidence evidence_of(int64_t rank, int64_t rows) const {
    if (!examination_.judgement.ranks.empty()) return examination_.judgement.ranks[rank].outcome.evidence();
    Evidence evidence = examination_.result.outcome.evidence();
    evidence.rows = std::min(evidence.rows, rows);
    return evidence;
  }

  // A rank's own failure, with what was found out about the call as a whole.
  static Failure in_place_of(const Failure& whole, Failure own) {
    own.property = whole.property;
    own.occasion = whole.occasion;
    own.shrunk_case = whole.shrunk_case;
    own.replay = whole.replay;
    own.culprit = whole.culprit;
    own.recurrence = whole.recurrence;
    return own;
  }

  void apply_verdict(Result& result, int64_t rank) const {
    if (result.status() == Status::Skipped || result.status() == Status::Unsupported) return;
    const std::string note = result.measurement ? result.message() : "";
    record_judgement(result, examination_.judgement.ranks[rank]);
    if (result.status() != Status::Pass) result.measurement.reset();
    if (result.status() == Status::Pass && !note.empty()) result.outcome.passed()->note = note;
    if (result.failed()) result = diagnosed(std::move(result), rank);
  }

  Result diagnosed(Result result, int64_t rank) const {
    Examination own{.result = std::move(result),
                    .acceptance = examination_.acceptance,
                    .profile = examination_.profile,
                    .arch = examination_.arch,
                    .outputs = outputs_of_rank(whole_.problem, examination_.outputs, rank),
                    .judgement = examination_.judgement.ranks[rank]};
    diagnose(judged_on_rank(whole_, rank), own);
    Failure& failure = *own.result.outcome.failure();
    if (const std::optional<ErrorPattern> pattern = dispatch_pattern(whole_, examination_, rank))
      failure.patterns.insert(failure.patterns.begin(), *pattern);
    failure = in_place_of(*examination_.result.failure(), failure);
    name_known_fault(judged_on_rank(whole_, rank), own);
    return std::move(own.result);
  }

  const Case& whole_;
  const Examination& examination_;
  const FailureOrigin& origin_;
  bool by_verdict_;             // each rank's own judgement stands
  std::set<int64_t> culprits_;  // of another failure; empty: all ranks
};

}  // namespace

std::vector<Result> results_of_ranks(const Case& whole, const Examination& examination,
                                     const FailureOrigin& origin) {
  const ResultSplitter splitter(whole, examination, origin);
  std::vector<Result> results(rank_count(whole.problem));
  for (int64_t rank = 0; rank < std::ssize(results); ++rank) results[rank] = splitter.result_of(rank);
  return results;
}

}  // namespace moecheck
