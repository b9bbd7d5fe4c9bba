// Looking up what users type. Letter case and the choice of '-' or '_' never matter.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace moecheck {

bool same_name(std::string_view a, std::string_view b);

// Throws InputError: "unknown KIND 'NAME'", with the nearest known name and the list of them.
[[noreturn]] void refuse_unknown(std::string_view kind, std::string_view name,
                                 const std::vector<std::string>& known);

// Splits at `separator`, trims white space, and drops empty items.
std::vector<std::string> split_list(std::string_view text, char separator = ',');
std::string join(const std::vector<std::string>& items, std::string_view separator = ",");

// The row of `table` with this `name` member.
template <typename Table>
const auto& find_by_name(const Table& table, std::string_view name, std::string_view kind) {
  for (const auto& row : table) {
    if (same_name(row.name, name)) return row;
  }
  std::vector<std::string> known;
  known.reserve(std::size(table));
  for (const auto& row : table) known.emplace_back(row.name);
  refuse_unknown(kind, name, known);
}

// The names of an enum whose values count up from 0, in that order.
template <typename Enum, size_t Count>
struct EnumNames {
  std::string_view kind;
  std::array<std::string_view, Count> names;

  std::string name(Enum value) const { return std::string(names.at(static_cast<size_t>(value))); }

  Enum parse(std::string_view text) const {
    for (size_t i = 0; i < Count; ++i) {
      if (same_name(names[i], text)) return static_cast<Enum>(i);
    }
    refuse_unknown(kind, text, {names.begin(), names.end()});
  }
};

}  // namespace moecheck
