#include "harness/fuzz/explorer.h"

#include <algorithm>
#include <cctype>

namespace moecheck {
namespace {

constexpr int64_t kMostFruitlessDraws = 3000;
constexpr int64_t kRefusalsToAvoid = 10;
// A trait may have been refused only for its company, so one draw in so many is tried anyway.
constexpr int64_t kRetryInterval = 8;

// The words of the line, without their numbers.
std::vector<std::string> traits_of(const CaseLine& line) {
  std::vector<std::string> words = split_list(to_string(line), ' ');
  for (std::string& word : words) {
    const size_t equals = word.find('=');
    if (equals != std::string::npos && std::isdigit(static_cast<unsigned char>(word[equals + 1])) != 0)
      word.resize(equals);
  }
  return words;
}

}  // namespace

std::optional<CaseLine> Explorer::next() {
  while (draws_ - last_taken_ < kMostFruitlessDraws) {
    std::optional<CaseLine> line = random_line(space_, seed_, draws_++);
    if (line && (last_taken_ == 0 || draws_ % kRetryInterval == 0 || !is_hopeless(*line))) return line;
  }
  return std::nullopt;
}

void Explorer::learn(const CaseLine& line, bool taken) {
  if (taken) last_taken_ = draws_;
  if (!taken) ++refusals_;
  // Before the first case is taken, a refusal says nothing about any one trait.
  if (last_taken_ == 0) return;
  for (const std::string& trait : traits_of(line)) {
    traits_[trait].taken |= taken;
    traits_[trait].refused += taken ? 0 : 1;
  }
}

bool Explorer::is_hopeless(const CaseLine& line) const {
  return std::ranges::any_of(traits_of(line), [&](const std::string& trait) {
    const auto found = traits_.find(trait);
    return found != traits_.end() && !found->second.taken && found->second.refused >= kRefusalsToAvoid;
  });
}

}  // namespace moecheck
