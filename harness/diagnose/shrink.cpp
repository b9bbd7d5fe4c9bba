#include "harness/diagnose/shrink.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "reference/core/error.h"

namespace moecheck {
namespace {

// Widths stay multiples of this, if they were: below it a kernel tends to fail for other reasons.
constexpr int64_t kWidthStep = 16;

enum class Size : uint8_t { Experts, Slots, Tokens, Hidden, Intermediate };

int64_t& size_of(CaseLine& line, Size size) {
  const std::array sizes{&line.experts, &line.router.top_k, &line.tokens, &line.hidden, &line.intermediate};
  return *sizes.at(static_cast<size_t>(size));
}

// 1, 2, 3, 4, 5, 8, 9, 16, 17 and so on, below `limit`.
std::vector<int64_t> tile_edges(int64_t limit) {
  std::set<int64_t> edges;
  for (int64_t power = 1; power < limit; power *= 2) edges.insert({power, power + 1});
  return {edges.begin(), edges.lower_bound(limit)};
}

// Brings along what a smaller size leaves no room for.
void settle(CaseLine& line) {
  Router& router = line.router;
  router.top_k = std::min(router.top_k, line.experts);
  const int64_t group = line.experts / router.n_group;
  if (line.experts % router.n_group != 0 || group < 2 || group * router.topk_group < router.top_k)
    router.n_group = router.topk_group = 1;
  line.nan_rows = std::min(line.nan_rows, std::max<int64_t>(line.tokens - 1, 0));
  if (router.valid_tokens) router.valid_tokens = std::min(*router.valid_tokens, line.tokens - line.nan_rows);
  if (line.sample >= line.tokens) line.sample = 0;
  line.shared_intermediate = std::min(line.shared_intermediate, line.intermediate);
}

std::string key_of(const std::string& word) { return word.substr(0, word.find('=')); }

// The keys of `line` that could go back to their defaults: first all, then those that go together, then each.
std::vector<std::vector<std::string>> option_groups(const CaseLine& line) {
  const std::vector<std::string> kept = split_list("op experts top_k hidden intermediate tokens seed v", ' ');
  std::vector<std::string> options;
  for (const std::string& word : split_list(to_string(line), ' ')) {
    const bool needed =
        std::ranges::count(kept, key_of(word)) > 0 || (key_of(word) == "data" && is_lattice(line.data));
    if (key_of(word) != word && !needed) options.push_back(key_of(word));
  }
  std::vector<std::vector<std::string>> groups{options};
  for (const char* stems :
       {"rout bias logits vocabulary", "shared", "tp", "ep placement", "activation gated alpha beta limit"}) {
    std::ranges::copy_if(options, std::back_inserter(groups.emplace_back()), [&](const std::string& key) {
      return std::ranges::any_of(split_list(stems, ' '),
                                 [&](const std::string& stem) { return key.starts_with(stem); });
    });
  }
  for (const std::string& key : options) groups.push_back({key});
  return groups;
}

CaseLine without_keys(const CaseLine& line, const std::vector<std::string>& keys) {
  std::vector<std::string> words = split_list(to_string(line), ' ');
  std::erase_if(words, [&](const std::string& word) { return std::ranges::count(keys, key_of(word)) > 0; });
  CaseLine plain = parse_case_line(join(words, " "));
  if (plain.tp.size < line.tp.size) plain.intermediate /= line.tp.size;
  return plain;
}

class LineShrinker {
 public:
  LineShrinker(const CaseLine& failing, SizeMultiples multiples,
               const std::function<Attempt(const CaseLine&)>& attempt)
      : failing_(failing), best_(failing), multiples_(multiples), attempt_(attempt) {
    multiples_.hidden = std::lcm(multiples.hidden, std::gcd(failing.hidden, kWidthStep));
    multiples_.intermediate =
        std::lcm(multiples.intermediate, std::gcd(failing.intermediate / failing.tp.size, kWidthStep));
    // A preset only gives defaults, which the line now spells out.
    best_.model.clear();
    tried_.insert(to_string(best_));
  }

  CaseLine run() {
    const CaseLine start = best_;
    leap();
    for (std::optional<CaseLine> before; before != best_ && !given_up_;) {
      before = best_;
      for (const Size size : {Size::Experts, Size::Slots, Size::Intermediate, Size::Hidden, Size::Tokens})
        minimize(size);
      drop_options();
    }
    return best_ == start ? failing_ : best_;
  }

 private:
  // Whether the changed line is new, and fails. It is then the best.
  bool take(const std::function<void(CaseLine&)>& change) {
    if (given_up_) return false;
    CaseLine line = best_;
    try {
      change(line);
      settle(line);
      // Through its text, which drops the sizes that its op does not have.
      line = parse_case_line(to_string(round_up_sizes(line, multiples_)));
    } catch (const InputError&) {
      return false;
    }
    const bool grew = line.hidden > best_.hidden || line.intermediate > best_.intermediate;
    if (grew || !tried_.insert(to_string(line)).second) return false;
    const Attempt outcome = attempt_(line);
    given_up_ = outcome == Attempt::GiveUp;
    if (outcome == Attempt::Fails) best_ = line;
    return outcome == Attempt::Fails;
  }

  // Small cases cost next to nothing, so they come first, and several sizes fall at once. With fewer experts
  // each gets other rows, so several batch sizes are tried for the tile that was at fault.
  void leap() {
    std::vector<int64_t> batches = tile_edges(best_.tokens);
    batches.push_back(best_.tokens);
    for (const bool narrow : {true, false}) {
      for (const int64_t experts : {1, 2, 4}) {
        for (const int64_t tokens : batches) {
          const bool taken = take([&](CaseLine& line) {
            line.experts = std::min(line.experts, experts * line.ep.size);
            line.tokens = tokens;
            if (narrow) line.hidden = line.intermediate = 1;
          });
          if (taken) return;
        }
      }
    }
    take([](CaseLine& line) { line.hidden = line.intermediate = 1; });
  }

  // Up the tile edges to the first that fails, then by halves between it and the one before.
  void minimize(Size size) {
    const auto fails_at = [&](int64_t value) {
      return take([&](CaseLine& line) { size_of(line, size) = value; });
    };
    int64_t low = 0;
    for (const int64_t edge : tile_edges(size_of(best_, size))) {
      if (fails_at(edge)) break;
      low = edge;
    }
    for (int64_t high = size_of(best_, size); high - low > 1;) {
      const int64_t middle = std::midpoint(low, high);
      (fails_at(middle) ? high : low) = middle;
    }
  }

  void drop_options() {
    for (const std::vector<std::string>& keys : option_groups(best_))
      take([&](CaseLine& line) { line = without_keys(line, keys); });
  }

  const CaseLine& failing_;
  CaseLine best_;
  SizeMultiples multiples_;
  const std::function<Attempt(const CaseLine&)>& attempt_;
  std::set<std::string> tried_;
  bool given_up_ = false;
};

}  // namespace

CaseLine shrink_line(const CaseLine& failing, const SizeMultiples& multiples,
                     const std::function<Attempt(const CaseLine&)>& attempt) {
  return LineShrinker(failing, multiples, attempt).run();
}

}  // namespace moecheck
