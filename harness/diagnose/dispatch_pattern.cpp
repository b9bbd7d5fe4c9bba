#include "harness/diagnose/dispatch_pattern.h"

#include <algorithm>
#include <set>

#include "cases/rank_split.h"
#include "harness/diagnose/wrong_elements.h"
#include "harness/judge/judge.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"

namespace moecheck {
namespace {

// An explanation must leave less than this share of the squared error.
constexpr double kMostErrorLeft = 0.02;

double squared_gap(std::span<const float> left, std::span<const float> right) {
  double sum = 0;
  for (size_t i = 0; i < left.size(); ++i) sum += (double{left[i]} - right[i]) * (double{left[i]} - right[i]);
  return sum;
}

// A rank's first wrong token, with what the reference makes of it.
class WrongToken {
 public:
  WrongToken(const Case& whole, const Examination& examination, int64_t rank, int64_t token)
      : whole_(whole.problem),
        examination_(examination),
        ranges_(token_ranges(whole_)),
        rank_(rank),
        token_(token) {
    const int64_t row = ranges_[rank].begin + token;
    const Routing routing = routing_behind(whole_, examination.outputs);
    const TensorMap reference = run_layer(whole_, examination.profile,
                                          {.routing = routing, .tokens = {{row}}, .stages = {"weighted"}});
    ids_ = to_integers(routing.ids[row]);
    if (reference.contains("weighted")) routes_ = to_floats(reference.at("weighted"));
    expected_ = to_floats(reference.at("out"));
    actual_ = to_floats(examination.outputs.at("out")[row]);
  }

  std::optional<ErrorPattern> from_another_rank() const {
    for (int64_t other = 0; other < std::ssize(ranges_); ++other) {
      if (other == rank_) continue;
      // The rows of a rank that passed are the right ones.
      const std::optional<Mismatch>& mismatch = examination_.judgement.ranks[other].mismatch;
      if (mismatch && mismatch->stage != "out") continue;
      const Tensor right =
          mismatch ? mismatch->expected
                   : examination_.outputs.at("out").slice(ranges_[other].begin, ranges_[other].end);
      for (int64_t row = 0; row < right.dim(0); ++row) {
        if (!is_explained_by(to_floats(right[row])) || is_zero(actual_)) continue;
        return ErrorPattern{PatternKind::OtherRanksResult,
                            {token_, mismatch && mismatch->rows ? (*mismatch->rows)[row] : row, other}};
      }
    }
    return std::nullopt;
  }

  // Tries each route, those to each rank, and those to all other ranks.
  std::optional<ErrorPattern> lost_routes() const {
    if (routes_.empty()) return std::nullopt;
    const LayerSpec& spec = layer_spec(whole_);
    const ExpertLocator locator(spec, whole_, ranges_.back().end);
    std::map<int64_t, std::vector<size_t>> slots_by_rank;
    std::vector<size_t> remote;
    for (size_t slot = 0; slot < ids_.size(); ++slot) {
      if (ids_[slot] < 0 || ids_[slot] >= spec.experts) continue;
      const int64_t owner = locator.rank(locator.physical(ranges_[rank_].begin + token_, ids_[slot]));
      if (is_explained_by(without({slot})))
        return ErrorPattern{PatternKind::LostRoute, {token_, ids_[slot], owner}};
      slots_by_rank[owner].push_back(slot);
      if (owner != rank_) remote.push_back(slot);
    }
    for (const auto& [owner, slots] : slots_by_rank) {
      if (is_explained_by(without(slots)))
        return ErrorPattern{PatternKind::LostRoutesToRank, {token_, owner}};
    }
    if (!is_explained_by(without(remote))) return std::nullopt;
    return ErrorPattern{PatternKind::LostRemoteRoutes, {token_}};
  }

 private:
  static bool is_zero(std::span<const float> values) {
    return std::ranges::all_of(values, [](float value) { return value == 0; });
  }

  bool is_explained_by(std::span<const float> values) const {
    return squared_gap(values, actual_) < kMostErrorLeft * squared_gap(expected_, actual_);
  }

  std::vector<float> without(const std::vector<size_t>& slots) const {
    const size_t hidden = routes_.size() / ids_.size();
    std::vector<float> values = expected_;
    for (const size_t slot : slots) {
      // An unsummed output has a place for each slot.
      for (size_t i = slot * hidden; i < (slot + 1) * hidden; ++i) values[i % values.size()] -= routes_[i];
    }
    return values;
  }

  const Problem& whole_;
  const Examination& examination_;
  std::vector<TokenRange> ranges_;
  int64_t rank_;
  int64_t token_;  // among the rank's own
  std::vector<int64_t> ids_;
  std::vector<float> routes_;
  std::vector<float> expected_;
  std::vector<float> actual_;
};

}  // namespace

std::optional<ErrorPattern> dispatch_pattern(const Case& whole, const Examination& examination,
                                             int64_t rank) {
  const std::optional<Mismatch>& mismatch = examination.judgement.ranks.at(rank).mismatch;
  if (!mismatch || (mismatch->stage != "out" && mismatch->stage != "weighted")) return std::nullopt;
  const WrongElements wrong(judged_on_rank(whole, rank).problem,
                            outputs_of_rank(whole.problem, examination.outputs, rank), *mismatch);
  if (wrong.tokens().empty() || !wrong.by_token()) return std::nullopt;
  try {
    const WrongToken token(whole, examination, rank, *wrong.tokens().begin());
    const std::optional<ErrorPattern> lost = token.lost_routes();
    return lost ? lost : token.from_another_rank();
  } catch (const InputError&) {
    return std::nullopt;  // the declared profile may be the very thing that failed
  }
}

}  // namespace moecheck
