#include "reference/core/params.h"

#include <algorithm>
#include <cmath>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

// Null when the key is missing and may be.
const Params::Value* find_value(const Params::Entries& entries, std::string_view key, bool has_fallback) {
  const auto found = entries.find(key);
  if (found != entries.end()) return &found->second;
  if (!has_fallback) refuse("the parameter '{}' is missing", key);
  return nullptr;
}

[[noreturn]] void refuse_type(std::string_view key, const Params::Value& value, std::string_view wanted) {
  // Without this, a number in quotes would read as "must be a number, not '1'".
  const bool is_text = std::holds_alternative<std::string>(value);
  refuse("'{}' must be {}, not {}'{}'", key, wanted, is_text ? "the text " : "", to_string(value));
}

}  // namespace

void Params::set(std::string_view key, Value value) {
  entries_.insert_or_assign(std::string(key), std::move(value));
}

void Params::erase(std::string_view key) { entries_.erase(std::string(key)); }

void Params::merge(const Params& other, std::string_view prefix) {
  for (const auto& [key, value] : other.entries_)
    entries_.insert_or_assign(std::string(prefix).append(key), value);
}

bool Params::flag(std::string_view key, std::optional<bool> fallback) const {
  const Value* value = find_value(entries_, key, fallback.has_value());
  if (value == nullptr) return *fallback;
  if (const auto* result = std::get_if<bool>(value)) return *result;
  const auto* number = std::get_if<int64_t>(value);
  if (number != nullptr && (*number == 0 || *number == 1)) return *number == 1;
  refuse_type(key, *value, "true or false");
}

int64_t Params::integer(std::string_view key, std::optional<int64_t> fallback) const {
  const Value* value = find_value(entries_, key, fallback.has_value());
  if (value == nullptr) return *fallback;
  if (const auto* result = std::get_if<int64_t>(value)) return *result;
  const auto* number = std::get_if<double>(value);
  if (number != nullptr && std::fabs(*number) <= 0x1p53 && *number == std::trunc(*number)) {
    return static_cast<int64_t>(*number);
  }
  refuse_type(key, *value, "a whole number");
}

double Params::real(std::string_view key, std::optional<double> fallback) const {
  const Value* value = find_value(entries_, key, fallback.has_value());
  if (value == nullptr) return *fallback;
  if (const auto* result = std::get_if<double>(value)) return *result;
  if (const auto* number = std::get_if<int64_t>(value)) return static_cast<double>(*number);
  refuse_type(key, *value, "a number");
}

std::string Params::text(std::string_view key, std::optional<std::string_view> fallback) const {
  const Value* value = find_value(entries_, key, fallback.has_value());
  if (value == nullptr) return std::string(*fallback);
  if (const auto* result = std::get_if<std::string>(value)) return *result;
  refuse_type(key, *value, "text");
}

std::vector<std::string> Params::list(std::string_view key) const { return split_list(text(key, "")); }

Params Params::under(std::string_view prefix) const {
  Params result;
  for (const auto& [key, value] : entries_) {
    if (key.starts_with(prefix)) result.set(std::string_view(key).substr(prefix.size()), value);
  }
  return result;
}

void Params::allow_only(const std::vector<std::string>& known, std::string_view kind) const {
  for (const auto& [key, value] : entries_) {
    if (std::ranges::find(known, key) == known.end()) refuse_unknown(kind, key, known);
  }
}

std::string to_string(const Params::Value& value) {
  return std::visit([](const auto& held) { return fmt::format("{}", held); }, value);
}

}  // namespace moecheck
