#pragma once

#include <map>
#include <string>

#include "cases/checkpoints/families.h"

namespace moecheck {

// Returns null if there is no such key. "a.b" names the member b of the object a.
const Json* find_key(const Json& config, std::string_view name);
// Compares two values as Python does, so that true equals 1, but ignores the case of letters in names.
bool same_value(const Json& a, const Json& b);

// The language model's part of a config.json, as its family reads it. Keys are asked for by their names in
// families.json, and messages use the names in the file. A getter refuses a required key that is missing.
class ConfigKeys {
 public:
  // Refuses a key that contradicts the family, or another name of the same key.
  ConfigKeys(const Json& json, const Family& family);

  // Returns null if the key has no value, by default or otherwise.
  const Json& json(std::string_view key) const;
  const std::string& name(std::string_view key) const { return setting(key).name; }
  bool is_given(std::string_view key) const { return setting(key).given; }  // by the file
  bool is_null(std::string_view key) const { return setting(key).nulled; }  // the file says null
  bool is_fixed(std::string_view key) const { return setting(key).fixed; }

  int64_t size(std::string_view key, int64_t least, int64_t most) const;
  float number(std::string_view key) const;
  float positive(std::string_view key) const;
  bool flag(std::string_view key) const;
  std::string text(std::string_view key) const;

 private:
  struct Setting {
    std::string name;
    Json value;
    bool given = false;
    bool nulled = false;
    bool fixed = false;
  };

  const Setting& setting(std::string_view key) const;
  Params scalar(std::string_view key) const;

  std::map<std::string, Setting, std::less<>> settings_;
};

// Refuses a key that the family does not know and whose name suggests that it concerns the MoE layer. `text`
// is the language model's part of `root`, and may be all of it.
void check_unknown_keys(const Json& root, const Json& text, const Family& family);

}  // namespace moecheck
