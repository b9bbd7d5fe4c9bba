#include "reference/layer/combine.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <utility>
#include <vector>

namespace moecheck {
namespace {

// Adds `value` to a sum kept as doubles that do not overlap, the smallest first (Shewchuk, 1997).
void grow_expansion(std::vector<double>& parts, double value) {
  size_t kept = 0;
  for (double part : parts) {
    if (std::fabs(value) < std::fabs(part)) std::swap(value, part);
    const double sum = value + part;
    const double error = part - (sum - value);
    if (error != 0) parts[kept++] = error;
    value = sum;
  }
  parts.resize(kept);
  parts.push_back(value);
}

// An inexact result gets an odd last bit, so that a later rounding to fewer bits is the only one that counts.
double round_to_odd(const std::vector<double>& parts) {
  double sum = 0;
  double error = 0;
  for (auto part = parts.rbegin(); part != parts.rend() && error == 0; ++part) {
    const double previous = std::exchange(sum, sum + *part);
    error = *part - (sum - previous);
  }
  if (error == 0 || (std::bit_cast<uint64_t>(sum) & 1) != 0) return sum;
  return std::nextafter(sum, std::copysign(std::numeric_limits<double>::infinity(), error));
}

// A float64 sum with an error bound decides almost every rounding, and exact_sum() the rest.
void add_exactly(std::span<const Term> terms, const Format& format, std::span<float> out) {
  std::vector<double> sums(out.size());
  std::vector<double> magnitudes(out.size());
  for (const Term& term : terms) {
    for (size_t n = 0; n < out.size(); ++n) {
      const double product = double{term.weight} * term.values[n];
      sums[n] += product;
      magnitudes[n] += std::fabs(product);
    }
  }
  // Halfway points of the 16-bit formats end in 12 zero bits or more, and must not be rounded twice.
  const uint32_t may_be_halfway = &format == &kF32 ? 0 : 0xFFF;
  const double relative_error = static_cast<double>(terms.size() + 1) * 0x1p-52;
  std::vector<double> products(terms.size());
  for (size_t n = 0; n < out.size(); ++n) {
    const double error = magnitudes[n] * relative_error;
    const auto low = std::bit_cast<uint32_t>(static_cast<float>(sums[n] - error));
    const auto high = std::bit_cast<uint32_t>(static_cast<float>(sums[n] + error));
    if (low == high && (may_be_halfway == 0 || (low & may_be_halfway) != 0 || magnitudes[n] == 0)) {
      out[n] = std::bit_cast<float>(low);
      continue;
    }
    for (size_t i = 0; i < terms.size(); ++i) products[i] = double{terms[i].weight} * terms[i].values[n];
    out[n] = exact_sum(products, format);
  }
  round_all(format, out);
}

void combine_exactly(const Profile& profile, const Format& dtype, std::vector<Term> terms, const Term* shared,
                     std::span<float> out) {
  std::vector<float> routed;
  if (shared != nullptr && profile.rounds(RoundingPoint::Routed)) {
    routed.resize(out.size());
    add_exactly(terms, dtype, routed);
    terms = {Term{routed}};
  }
  if (shared != nullptr) terms.push_back(*shared);
  add_exactly(terms, profile.rounds(RoundingPoint::Out) ? dtype : kF32, out);
}

void add_term(const Profile& profile, const Format& dtype, const Term& term, std::span<float> out) {
  if (term.weight == 1) {
    for (size_t n = 0; n < out.size(); ++n) out[n] += term.values[n];
  } else {
    for (size_t n = 0; n < out.size(); ++n) out[n] = std::fma(term.weight, term.values[n], out[n]);
  }
  if (profile.combine == Combine::BySlot || profile.combine == Combine::ByExpert) round_all(dtype, out);
}

void add_row(std::span<const float> row, std::span<float> sum) {
  for (size_t n = 0; n < sum.size(); ++n) sum[n] += row[n];
}

// Leaves the sum in the first.
void merge_lanes(LaneMerge merge, std::vector<std::vector<float>>& lanes) {
  const size_t count = lanes.size();
  for (size_t lane = 1; merge == LaneMerge::InOrder && lane < count; ++lane) add_row(lanes[lane], lanes[0]);
  for (size_t step = count / 2; merge == LaneMerge::Halves && step > 0; step /= 2) {
    for (size_t lane = 0; lane < step; ++lane) add_row(lanes[lane + step], lanes[lane]);
  }
  for (size_t step = 1; merge == LaneMerge::Pairs && step < count; step *= 2) {
    for (size_t lane = 0; lane < count; lane += 2 * step) add_row(lanes[lane + step], lanes[lane]);
  }
}

// A slot without a route keeps its place in the order.
void add_in_lanes(const Profile& profile, const Format& dtype, std::vector<Term> terms, bool second_first,
                  std::span<float> out) {
  const SumOrder& order = profile.sum_order;
  const auto run_of = [&](const Term& term) { return order.run == 0 ? 0 : term.slot / order.run; };
  const auto place_of = [&](const Term& term) { return term.slot - run_of(term) * order.run; };
  std::ranges::stable_sort(terms, {}, [&](const Term& term) {
    const int64_t turn = place_of(term) / order.lanes;
    return std::pair(run_of(term), second_first && turn < 2 ? 1 - turn : turn);
  });
  for (auto term = terms.begin(); term != terms.end();) {
    std::vector<std::vector<float>> lanes(order.lanes, std::vector<float>(out.size()));
    for (const int64_t run = run_of(*term); term != terms.end() && run_of(*term) == run; ++term)
      add_term(profile, dtype, *term, lanes[place_of(*term) % order.lanes]);
    merge_lanes(order.merge, lanes);
    add_row(lanes[0], out);
  }
}

void add_in_order(const Profile& profile, const Format& dtype, const std::vector<Term>& terms,
                  std::span<float> out) {
  const Columns swapped = profile.sum_order.second_first;
  add_in_lanes(profile, dtype, terms, swapped == Columns::All || swapped == Columns::Even, out);
  if (swapped == Columns::None || swapped == Columns::All) return;
  std::vector<float> odd(out.size());
  add_in_lanes(profile, dtype, terms, swapped == Columns::Odd, odd);
  for (size_t n = 1; n < out.size(); n += 2) out[n] = odd[n];
}

// Each rank sends one row in the dtype. The token's own rank adds them in order, and then any other term.
void combine_by_ranks(const Profile& profile, const Format& dtype, std::span<const Term> routes,
                      const Term* shared, std::span<float> out) {
  std::map<int64_t, std::vector<Term>> by_rank;
  for (const Term& term : routes) by_rank[term.rank].push_back(term);
  const auto at_home = by_rank.extract(kNoRank);
  const Profile on_rank{.combine = profile.combine, .sum_order = profile.sum_order};
  std::vector<float> rows(by_rank.size() * out.size());
  std::vector<Term> terms;
  for (const auto& [rank, own] : by_rank) {
    const std::span<float> row = std::span(rows).subspan(terms.size() * out.size(), out.size());
    combine(on_rank, dtype, own, nullptr, row);
    terms.push_back({row});
  }
  if (at_home) std::ranges::copy(at_home.mapped(), std::back_inserter(terms));
  combine(
      {.round = profile.round, .combine = profile.combine == Combine::Exact ? Combine::Exact : Combine::F32},
      dtype, terms, shared, out);
}

}  // namespace

float exact_sum(std::span<const double> terms, const Format& format) {
  double plain = 0;
  for (const double term : terms) plain += term;
  if (!std::isfinite(plain)) return round_to(format, plain);
  thread_local std::vector<double> parts;
  parts.clear();
  for (const double term : terms) grow_expansion(parts, term);
  return round_to(format, round_to_odd(parts));
}

void combine(const Profile& profile, const Format& dtype, std::span<const Term> routes, const Term* shared,
             std::span<float> out) {
  const auto has_rank = [](const Term& term) { return term.rank != kNoRank; };
  if (profile.rounds(RoundingPoint::Rank) && std::ranges::any_of(routes, has_rank))
    return combine_by_ranks(profile, dtype, routes, shared, out);
  std::vector<Term> terms(routes.begin(), routes.end());
  if (profile.combine == Combine::Exact) {
    combine_exactly(profile, dtype, std::move(terms), shared, out);
    return;
  }
  if (profile.combine == Combine::ByExpert || profile.combine == Combine::F32ByExpert)
    std::ranges::stable_sort(terms, {}, &Term::expert);
  std::ranges::fill(out, 0.0F);
  if (profile.sum_order != SumOrder()) {
    add_in_order(profile, dtype, terms, out);
  } else {
    for (const Term& term : terms) add_term(profile, dtype, term, out);
  }
  if (shared != nullptr) {
    if (profile.rounds(RoundingPoint::Routed)) round_all(dtype, out);
    add_term(profile, dtype, *shared, out);
  }
  if (profile.rounds(RoundingPoint::Out)) round_all(dtype, out);
}

}  // namespace moecheck
