// Enums that are stored by name. Each has an overload of stored_names(), in the order of its values.
#pragma once

#include <array>
#include <string_view>

namespace moecheck {

template <typename Enum>
concept StoredByName = requires(Enum value) { stored_names(value); };

template <StoredByName Enum>
constexpr std::string_view name_of(Enum value) {
  return stored_names(value).at(static_cast<size_t>(value));
}

template <StoredByName Enum>
constexpr auto all_values(Enum /*any*/) {
  std::array<Enum, stored_names(Enum{}).size()> values{};
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<Enum>(i);
  return values;
}

template <typename... Names>
constexpr std::array<std::string_view, sizeof...(Names)> name_list(Names... names) {
  return {names...};
}

}  // namespace moecheck
