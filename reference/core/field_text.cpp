#include "reference/core/field_text.h"

#include <charconv>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {

Params read_fields(std::string_view text, std::string_view kind) {
  Params fields;
  for (const std::string& item : split_list(text, '/')) {
    const size_t equals = item.find('=');
    if (equals == std::string::npos) refuse("'{}' in {} must have the form field=value", item, kind);
    const std::string key = item.substr(0, equals);
    const std::string value = item.substr(equals + 1);
    int64_t number = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
    if (error == std::errc() && end == value.data() + value.size()) {
      fields.set(key, number);
    } else {
      fields.set(key, value);
    }
  }
  return fields;
}

std::string changed_fields(const Params& fields, const Params& defaults) {
  std::string text;
  for (const auto& [key, value] : fields.entries()) {
    if (value != defaults.entries().at(key)) text += "/" + key + "=" + to_string(value);
  }
  return text;
}

}  // namespace moecheck
