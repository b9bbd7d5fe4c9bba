#include "harness/diagnose/conditions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <set>

namespace moecheck {
namespace {

using ConditionKind = Condition::Kind;

constexpr size_t kMostConditions = 3;
// Some dozens of conditions are tried, so each is held to a small chance.
constexpr double kMostChanceOfCondition = 1e-3;
constexpr double kFewestPassesExcluded = 0.1;

struct Traits {
  std::map<std::string, std::string> words;
  std::map<std::string, int64_t> sizes;
  int64_t block = 0;  // the columns that one scale of the weights covers; 0: all
};

Traits traits_of(const CaseLine& line) {
  Traits traits{.sizes = {{"tokens", line.tokens},
                          {"routes", line.tokens * line.top_k()},
                          {"experts", line.experts},
                          {"top_k", line.top_k()},
                          {"hidden", line.hidden},
                          {"intermediate", line.intermediate / line.tp.size}},
                .block = line.scheme.weights.blocked() ? line.scheme.weights.block_cols : 0};
  for (const std::string& word : split_list(to_string(line), ' ')) {
    const size_t equals = word.find('=');
    const std::string key = word.substr(0, equals);
    if (equals != std::string::npos && !traits.sizes.contains(key))
      traits.words[key] = word.substr(equals + 1);
  }
  for (const char* key : {"op", "data", "seed", "token_seed", "sample", "v"}) traits.words.erase(key);
  if (has_scheme(line.op)) traits.words["scheme"] = line.scheme.name;
  return traits;
}

bool meets(const Traits& traits, const Condition& condition) {
  if (condition.kind == ConditionKind::OneOf)
    return traits.words.contains(condition.key) &&
           std::ranges::count(condition.values, traits.words.at(condition.key)) > 0;
  const int64_t size = traits.sizes.at(condition.key);
  if (condition.kind == ConditionKind::SeveralBlocks) return traits.block > 0 && size > traits.block;
  if (condition.kind == ConditionKind::NoMultipleOf) return size % condition.number != 0;
  return (size > condition.number) == (condition.kind == ConditionKind::Above);
}

// Limits in kernels are powers of two, so a threshold is one where it can be.
void add_size_conditions(const std::string& key, std::span<const Traits> failing,
                         std::vector<Condition>& conditions) {
  const auto [least, most] =
      std::ranges::minmax(failing, {}, [&](const Traits& traits) { return traits.sizes.at(key); });
  const auto smallest = static_cast<uint64_t>(least.sizes.at(key));
  if (smallest > 1)
    conditions.push_back({ConditionKind::Above, key, {}, static_cast<int64_t>(std::bit_floor(smallest - 1))});
  conditions.push_back({ConditionKind::AtMost,
                        key,
                        {},
                        static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(most.sizes.at(key))))});
  for (int64_t tile = 256; tile >= 2; tile /= 2)
    conditions.push_back({ConditionKind::NoMultipleOf, key, {}, tile});
}

// The more telling kinds first, since the first of equals is chosen.
std::vector<Condition> common_conditions(std::span<const Traits> failing) {
  std::vector<Condition> conditions;
  for (const auto& [key, first_value] : failing.front().words) {
    std::set<std::string> values;
    for (const Traits& traits : failing)
      values.insert(traits.words.contains(key) ? traits.words.at(key) : first_value);
    conditions.insert(key == "scheme" ? conditions.begin() : conditions.end(),
                      {ConditionKind::OneOf, key, {values.begin(), values.end()}});
  }
  for (const char* key : {"intermediate", "hidden"})
    conditions.push_back({ConditionKind::SeveralBlocks, key});
  for (const char* key : {"tokens", "routes", "experts", "top_k", "hidden", "intermediate"})
    add_size_conditions(key, failing, conditions);
  std::erase_if(conditions, [&](const Condition& condition) {
    return !std::ranges::all_of(failing, [&](const Traits& traits) { return meets(traits, condition); });
  });
  return conditions;
}

// Each listed value, and a threshold, was read off one of the failures, which therefore do not count as
// evidence.
bool is_significant(const Condition& condition, double failures, double passes, double passes_left) {
  const double evidence = failures - static_cast<double>(std::max<size_t>(condition.values.size(), 1));
  return passes - passes_left >= std::max(1.0, kFewestPassesExcluded * passes) &&
         std::pow((failures + passes_left) / (failures + passes), evidence) < kMostChanceOfCondition;
}

}  // namespace

Separation separate(std::span<const CaseLine> failing, std::span<const CaseLine> passing) {
  if (failing.empty()) return {};
  std::vector<Traits> failures;
  std::set<std::pair<Op, Data>> kinds;
  for (const CaseLine& line : failing) {
    failures.push_back(traits_of(line));
    kinds.emplace(line.op, line.data);
  }
  std::vector<Traits> passes;
  for (const CaseLine& line : passing) {
    if (kinds.contains({line.op, line.data})) passes.push_back(traits_of(line));
  }
  const auto passes_that_meet = [&](const Condition& condition) {
    return static_cast<double>(
        std::ranges::count_if(passes, [&](const Traits& traits) { return meets(traits, condition); }));
  };
  std::vector<Condition> candidates = common_conditions(failures);
  Separation separation;
  while (separation.conditions.size() < kMostConditions) {
    std::vector<Condition> significant;
    std::ranges::copy_if(candidates, std::back_inserter(significant), [&](const Condition& condition) {
      return is_significant(condition, static_cast<double>(failures.size()),
                            static_cast<double>(passes.size()), passes_that_meet(condition));
    });
    if (significant.empty()) break;
    const Condition best = std::ranges::min(significant, {}, passes_that_meet);
    std::erase_if(passes, [&](const Traits& traits) { return !meets(traits, best); });
    separation.conditions.insert(
        best.key == "scheme" ? separation.conditions.begin() : separation.conditions.end(), best);
  }
  separation.passes = std::ssize(passes);
  return separation;
}

}  // namespace moecheck
