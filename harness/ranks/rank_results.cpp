#include "harness/ranks/rank_results.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "harness/diagnose/diagnosis.h"
#include "harness/diagnose/wrong_elements.h"
#include "harness/ranks/dispatch_pattern.h"
#include "harness/ranks/split.h"

namespace moecheck {
namespace {

// The ranks that hold the rows that a property found wrong.
std::set<int64_t> ranks_in_breach(const Breach& breach) {
  std::set<int64_t> ranks;
  if (!breach.mismatch) return ranks;
  const WrongElements wrong(breach.test.problem, breach.outputs, *breach.mismatch);
  const std::vector<TokenRange> ranges = token_ranges(breach.test.problem);
  for (int64_t rank = 0; rank < std::ssize(ranges) && wrong.row_noun() == "token"; ++rank) {
    if (std::ranges::any_of(wrong.tokens(), [&](int64_t token) { return ranges[rank].holds(token); }))
      ranks.insert(rank);
  }
  return ranks;
}

class ResultSplitter {
 public:
  ResultSplitter(const Case& whole, const Examination& examination, const Blame& blame)
      : whole_(whole), examination_(examination), blame_(blame) {
    const Result& result = examination.result;
    const std::vector<Judgement>& judged = examination.judgement.ranks;
    blamed_at_ = blame.culprits.empty() ? std::string::npos : result.message.find(blame.completion.message);
    by_verdict_ = !judged.empty() && (!is_failure(result.status) ||
                                      std::ranges::count(judged, Status::Fail, &Judgement::status) > 0);
    if (by_verdict_ || !is_failure(result.status)) return;
    if (blamed_at_ != std::string::npos) {
      for (const auto& [rank, message] : blame.culprits) culprits_.insert(rank);
    } else if (examination.breach) {
      culprits_ = ranks_in_breach(*examination.breach);
    }
  }

  Result result_of(int64_t rank) const {
    Result result = examination_.result;
    result.case_line = line_with_rank(whole_, rank);
    result.rows = token_ranges(whole_.problem)[rank].size();
    result.rows_checked = std::min(result.rows_checked, result.rows);
    if (examination_.outputs.contains("out") && !result.output_hash.empty())
      result.output_hash =
          output_hash(whole_.problem, outputs_of_rank(whole_.problem, examination_.outputs, rank));
    if (!examination_.judgement.ranks.empty()) {
      result.rows_checked = examination_.judgement.ranks[rank].rows_checked;
      result.elements_checked = examination_.judgement.ranks[rank].elements_checked;
    }
    if (by_verdict_) {
      apply_verdict(result, rank);
    } else if (!culprits_.empty() && !culprits_.contains(rank)) {
      excuse(result);
    } else if (blamed_at_ != std::string::npos && blame_.culprits.contains(rank)) {
      result.message.replace(blamed_at_, blame_.completion.message.size(), blame_.culprits.at(rank));
    }
    return result;
  }

 private:
  void apply_verdict(Result& result, int64_t rank) const {
    const Judgement& judgement = examination_.judgement.ranks[rank];
    if (result.status == Status::Skipped || result.status == Status::Unsupported) return;
    const std::string note = result.status == Status::Pass && result.measurement ? result.message : "";
    record_judgement(result, judgement);
    result.diagnosis.reset();
    if (result.status != Status::Pass) result.measurement.reset();
    if (result.status == Status::Pass && !note.empty()) result.message = note;
    if (result.status == Status::Fail) result = diagnosed(std::move(result), rank);
  }

  Result diagnosed(Result result, int64_t rank) const {
    Examination own{.result = std::move(result),
                    .acceptance = examination_.acceptance,
                    .profile = examination_.profile,
                    .arch = examination_.arch,
                    .outputs = outputs_of_rank(whole_.problem, examination_.outputs, rank),
                    .judgement = examination_.judgement.ranks[rank]};
    diagnose(judged_on_rank(whole_, rank), own);
    Diagnosis& diagnosis = *own.result.diagnosis;
    if (const std::string pattern = dispatch_pattern(whole_, examination_, rank); !pattern.empty())
      diagnosis.pattern = diagnosis.pattern.empty() ? pattern : pattern + "; " + diagnosis.pattern;
    diagnosis.shrunk_case = examination_.result.diagnosis->shrunk_case;
    diagnosis.replay = examination_.result.diagnosis->replay;
    return std::move(own.result);
  }

  void excuse(Result& result) const {
    result.status = Status::Skipped;
    result.verdict.reset();
    result.diagnosis.reset();
    result.message = fmt::format("the call failed on {}", describe_set("rank", culprits_));
  }

  const Case& whole_;
  const Examination& examination_;
  const Blame& blame_;
  size_t blamed_at_;            // where the result's message quotes the blame, if that is of this failure
  bool by_verdict_;             // each rank's own judgement stands
  std::set<int64_t> culprits_;  // of another failure; empty: all ranks
};

}  // namespace

std::vector<Result> results_of_ranks(const Case& whole, const Examination& examination, const Blame& blame) {
  const ResultSplitter splitter(whole, examination, blame);
  std::vector<Result> results(rank_count(whole.problem));
  for (int64_t rank = 0; rank < std::ssize(results); ++rank) results[rank] = splitter.result_of(rank);
  return results;
}

}  // namespace moecheck
