#include "reports/gate/known_scopes.h"

#include <algorithm>

#include "reports/gate/names.h"

namespace moecheck {
namespace {

// A word without a value, such as a scheme, is its own key.
std::string key_in(const std::string& word) { return word.substr(0, word.find('=')); }

bool fits_folded(const std::string& pattern, const std::string& name) {
  return pattern.empty() || fits_wildcards(pattern, name);
}

}  // namespace

KnownScopes::KnownScopes(const std::vector<KnownFailure>& entries) {
  for (const KnownFailure& entry : entries) {
    Scope scope{folded_name(entry.backend), folded_name(entry.tactic), folded_name(entry.device)};
    Words keys;
    Words exact;
    Words words = words_of(folded_name(entry.case_words));
    std::ranges::sort(words);
    for (const std::string& word : words) {
      const bool is_exact = word.find('*') == std::string::npos;
      (is_exact ? exact : scope.other_words).push_back(word);
      if (is_exact) keys.push_back(key_in(word));
    }
    by_keys_and_words_[keys][exact].push_back(scopes_.size());
    scopes_.push_back(std::move(scope));
  }
}

std::vector<size_t> KnownScopes::covering(const Result& result) const {
  if (scopes_.empty()) return {};
  const Words words = words_of(folded_name(result.case_line));
  std::map<std::string, std::string> by_key;
  for (const std::string& word : words) by_key[key_in(word)] = word;
  const Scope own{folded_name(result.backend), folded_name(result.tactic), folded_name(result.device)};
  const auto has_word = [&](const std::string& pattern) {
    return std::ranges::any_of(words, [&](const std::string& word) { return fits_wildcards(pattern, word); });
  };
  const auto covers = [&](size_t place) {
    const Scope& scope = scopes_[place];
    return fits_folded(scope.backend, own.backend) && fits_folded(scope.tactic, own.tactic) &&
           fits_folded(scope.device, own.device) && std::ranges::all_of(scope.other_words, has_word);
  };
  std::vector<size_t> places;
  for (const auto& [keys, by_words] : by_keys_and_words_) {
    if (!std::ranges::all_of(keys, [&](const std::string& key) { return by_key.contains(key); })) continue;
    Words exact(keys.size());
    std::ranges::transform(keys, exact.begin(), [&](const std::string& key) { return by_key.at(key); });
    if (const auto found = by_words.find(exact); found != by_words.end())
      std::ranges::copy_if(found->second, std::back_inserter(places), covers);
  }
  std::ranges::sort(places);
  return places;
}

}  // namespace moecheck
