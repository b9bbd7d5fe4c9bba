#include "cases/generate/margins.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/functions/elementary.h"

namespace moecheck {
namespace {

constexpr double kScoreError = 0x1p-7;  // a few roundings to bf16
constexpr int kMostMoves = 48;

// An expert or a group, with the range that its choice value may lie in.
struct Entrant {
  double low = 0;
  double high = 0;
  std::array<int64_t, 2> experts{};  // whose logits make that value
};

std::vector<double> scores_of(Score score, std::span<const float> logits) {
  std::vector<double> scores(logits.begin(), logits.end());
  const double top = *std::ranges::max_element(logits);
  double sum = 0;
  for (double& value : scores) {
    if (score == Score::Softmax) sum += value = portable_exp(value - top);
    if (score == Score::Sigmoid) value = 1 / (1 + portable_exp(-value));
    if (score == Score::SqrtSoftplus) {
      value = std::sqrt(std::max(value, 0.0) + portable_log1p(portable_exp(-std::fabs(value))));
    }
  }
  if (score == Score::Softmax) {
    for (double& value : scores) value /= sum;
  }
  return scores;
}

// Puts the best `count` first. The order is total, so the result does not depend on the standard library.
void rank_best(std::span<Entrant> entrants, int64_t count) {
  std::ranges::partial_sort(entrants, entrants.begin() + count, [](const Entrant& a, const Entrant& b) {
    return std::pair(a.low + a.high, b.experts[0]) > std::pair(b.low + b.high, a.experts[0]);
  });
}

// Returns the winners and losers whose ranges overlap, among entrants that are already ranked.
template <typename Contest>
std::optional<Contest> overlap(std::span<const Entrant> ranked, int64_t places) {
  if (places >= std::ssize(ranked)) return {};
  const double lowest = std::ranges::min(ranked.first(places), {}, &Entrant::low).low;
  const double highest = std::ranges::max(ranked.subspan(places), {}, &Entrant::high).high;
  if (lowest > highest) return {};
  Contest contest;
  for (int64_t i = 0; i < std::ssize(ranked); ++i) {
    if (i < places ? ranked[i].low > highest : ranked[i].high < lowest) continue;
    std::vector<int64_t>& side = i < places ? contest.winners : contest.losers;
    side.push_back(ranked[i].experts[0]);
    if (ranked[i].experts[1] != ranked[i].experts[0]) side.push_back(ranked[i].experts[1]);
  }
  return contest;
}

// A multiple of 2^-8 that bf16 holds, and so fp16 too.
float to_sixteen_bits(float logit) { return round_to(kBf16, std::round(logit * 256) / 256); }

}  // namespace

Margins::Margins(const CaseLine& line, std::vector<float> bias)
    : router_(line.router),
      bias_(std::move(bias)),
      hashed_(line.vocabulary > 0),
      sum_error_(line.bias == BiasData::Offset ? 0x1p-21 : 0x1p-7),
      logit_error_(line.route == RouteFrom::Router ? 0x1p-8 : 0) {
  bias_.resize(line.routable_experts());
  if (router_.bias_dtype != &kF32) round_all(*router_.bias_dtype, bias_);
}

std::optional<Margins::Contest> Margins::nearest_contest(std::span<const float> logits) const {
  if (hashed_) return {};
  const std::vector<double> scores = scores_of(router_.score, logits);
  std::vector<Entrant> experts(logits.size());
  for (int64_t id = 0; id < std::ssize(experts); ++id) {
    // A score moves by no more than its logit does, relatively, and a sigmoid by less as it nears 1.
    const double slope = router_.score == Score::Sigmoid ? 1 - scores[id] : 1;
    const double error =
        std::fabs(scores[id]) * (kScoreError + logit_error_ * slope * std::fabs(logits[id])) +
        std::fabs(bias_[id]) * sum_error_;
    experts[id] = {scores[id] + bias_[id] - error, scores[id] + bias_[id] + error, {id, id}};
  }
  if (router_.n_group > 1) {
    const int64_t size = std::ssize(experts) / router_.n_group;
    const int64_t counted = router_.group_score == GroupScore::Top2 ? std::min<int64_t>(2, size) : 1;
    std::vector<Entrant> groups(router_.n_group);
    for (int64_t group = 0; group < router_.n_group; ++group) {
      const std::span<Entrant> members = std::span(experts).subspan(group * size, size);
      rank_best(members, counted);
      const Entrant& second = members[counted - 1];
      groups[group] = {members[0].low + second.low,
                       members[0].high + second.high,
                       {members[0].experts[0], second.experts[0]}};
    }
    rank_best(groups, router_.topk_group);
    if (auto contest = overlap<Contest>(groups, router_.topk_group)) return contest;
    std::vector<Entrant> kept;
    for (const Entrant& group : std::span(groups).first(router_.topk_group)) {
      std::copy_n(experts.begin() + group.experts[0] / size * size, size, std::back_inserter(kept));
    }
    experts = std::move(kept);
  }
  rank_best(experts, std::min(router_.top_k, std::ssize(experts)));
  return overlap<Contest>(experts, router_.top_k);
}

void Margins::separate(std::span<float> logits) const {
  for (float& logit : logits) logit = to_sixteen_bits(logit);
  for (int move = 0; move < kMostMoves; ++move) {
    const std::optional<Contest> contest = nearest_contest(logits);
    if (!contest) return;
    const float step = 0.125F + 0.03125F * static_cast<float>(move);
    for (const int64_t id : contest->winners) logits[id] = to_sixteen_bits(logits[id] + step);
    for (const int64_t id : contest->losers) logits[id] = to_sixteen_bits(logits[id] - step);
  }
}

}  // namespace moecheck
