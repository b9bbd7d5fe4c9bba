#include "harness/fuzz/explorer.h"

#include <algorithm>
#include <cctype>

namespace moecheck {
namespace {

constexpr int64_t kMostFruitlessDraws = 3000;
constexpr int64_t kRefusalsToAvoid = 3;
// A trait may have been refused only at some sizes, so one draw in so many is tried anyway.
constexpr int64_t kRetryInterval = 16;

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
    if (line && (draws_ % kRetryInterval == 0 || !is_hopeless(*line))) return line;
  }
  return std::nullopt;
}

// A refusal is held against a trait only if all the line's others have been taken before.
void Explorer::learn(const CaseLine& line, bool taken) {
  std::vector<std::string> fresh = traits_of(line);
  std::erase_if(fresh, [&](const std::string& trait) { return traits_[trait].taken; });
  if (taken) {
    last_taken_ = draws_;
    for (const std::string& trait : fresh) traits_[trait].taken = true;
  } else if (fresh.size() == 1) {
    ++traits_[fresh.front()].refused;
  }
}

bool Explorer::is_hopeless(const CaseLine& line) const {
  return std::ranges::any_of(traits_of(line), [&](const std::string& trait) {
    const auto found = traits_.find(trait);
    return found != traits_.end() && !found->second.taken && found->second.refused >= kRefusalsToAvoid;
  });
}

}  // namespace moecheck
