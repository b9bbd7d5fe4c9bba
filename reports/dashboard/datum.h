#pragma once

#include <cmath>
#include <functional>
#include <optional>

#include "json/tree.h"
#include "reports/text.h"

namespace moecheck {

// A value as the page takes it: texts are printable, numbers have six digits, and nulls are left out.
struct Datum {
  Datum() = default;
  Datum(std::string_view text) : json(plain_text(text)) {}
  Datum(const std::string& text) : json(plain_text(text)) {}
  Datum(std::integral auto value) : json(value) {}
  Datum(double number) : json(std::isfinite(number) ? json_number(number, 6) : Json()) {}
  template <typename T>
  Datum(const std::optional<T>& value) : Datum(value ? Datum(*value) : Datum()) {}

  static Datum object(std::initializer_list<std::pair<const char*, Datum>> members) {
    Datum datum;
    for (const auto& [key, value] : members) {
      if (!value.json.is_null()) datum.json[key] = value.json;
    }
    return datum;
  }

  template <typename Range, typename Convert = std::identity>
  static Datum list(const Range& items, Convert convert = {}) {
    Datum datum;
    datum.json = Json::array();
    for (const auto& item : items) datum.json.push_back(Datum(std::invoke(convert, item)).json);
    return datum;
  }

  Json json;
};

}  // namespace moecheck
