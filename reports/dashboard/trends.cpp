#include "reports/dashboard/trends.h"

#include <algorithm>
#include <array>

#include "reports/summary.h"

namespace moecheck {
namespace {

class TrendBuilder {
 public:
  void add(TrendStep step, bool accepted, int64_t points, const SlowdownRule& rule) {
    const Measurement& time = *step.result->measurement;
    const auto change_since = [&](std::optional<size_t> earlier) {
      return earlier ? compare_times(*trend_.steps[*earlier].result->measurement, time, points, rule)
                     : TimeChange();
    };
    const bool is_fit = unfit_to_compare(time).empty();
    step.compared_with = last_fit_;
    step.change = change_since(last_fit_);
    if (is_fit) last_fit_ = trend_.steps.size();

    trend_.baseline = accepted ? std::nullopt : baseline_;
    trend_.since_baseline = change_since(trend_.baseline);
    const TimeChange::Kind kind = trend_.since_baseline.kind;
    const bool sets_the_pace =
        kind == TimeChange::Kind::Faster || (kind == TimeChange::Kind::Refused && is_fit);
    if (accepted || (sets_the_pace && !has_accepted_)) baseline_ = trend_.steps.size();
    has_accepted_ = has_accepted_ || accepted;
    trend_.steps.push_back(std::move(step));
  }

  Trend finish() && { return std::move(trend_); }

 private:
  Trend trend_;
  std::optional<size_t> last_fit_;
  std::optional<size_t> baseline_;  // of the next step
  bool has_accepted_ = false;
};

}  // namespace

std::vector<Trend> trends_of(const std::vector<StoredRun>& runs, const SlowdownRule& rule) {
  std::vector<TrendBuilder> builders;
  std::map<std::array<std::string_view, 4>, size_t> places;
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::vector<Result>& results = runs[index].results;
    const int64_t points = std::ranges::count_if(results, has_good_time);
    for (const Result& result : results) {
      if (!has_good_time(result)) continue;
      const auto [place, is_new] = places.try_emplace(
          {result.case_line, result.backend, result.tactic, result.device}, builders.size());
      if (is_new) builders.emplace_back();
      builders[place->second].add({&result, index}, runs[index].accepted, points, rule);
    }
  }
  std::vector<Trend> trends;
  trends.reserve(builders.size());
  for (TrendBuilder& builder : builders) trends.push_back(std::move(builder).finish());
  return trends;
}

}  // namespace moecheck
