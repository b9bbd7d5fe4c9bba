#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace moecheck {

// A flat typed key-value list: the form that parameters and profiles take in files and across the ABI.
// Nested keys are dotted ("routing.score"), and lists are text with commas. Code that computes reads it once
// into a struct. A getter throws InputError on a value of another type, or a missing key with no fallback.
class Params {
 public:
  using Value = std::variant<bool, int64_t, double, std::string>;
  using Entries = std::map<std::string, Value, std::less<>>;

  Params() = default;
  Params(std::initializer_list<Entries::value_type> entries) : entries_(entries) {}

  void set(std::string_view key, Value value);
  void erase(std::string_view key);
  // Adds the entries of `other`, each under `prefix`, in place of any with the same key.
  void merge(const Params& other, std::string_view prefix = "");

  bool has(std::string_view key) const { return entries_.contains(key); }
  bool flag(std::string_view key, std::optional<bool> fallback = {}) const;
  int64_t integer(std::string_view key, std::optional<int64_t> fallback = {}) const;
  double real(std::string_view key, std::optional<double> fallback = {}) const;
  std::string text(std::string_view key, std::optional<std::string_view> fallback = {}) const;
  std::vector<std::string> list(std::string_view key) const;  // empty when the key is missing

  // The entries whose keys start with `prefix`, without it.
  Params under(std::string_view prefix) const;
  // Refuses, with a suggestion, any key that is not in `known`. `kind` says what the keys are.
  void allow_only(const std::vector<std::string>& known, std::string_view kind) const;

  const Entries& entries() const { return entries_; }
  bool empty() const { return entries_.empty(); }
  bool operator==(const Params&) const = default;

 private:
  Entries entries_;
};

std::string to_string(const Params::Value& value);

}  // namespace moecheck
