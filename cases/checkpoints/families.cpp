#include "cases/checkpoints/families.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "cases/checkpoints/config_keys.h"
#include "cases/checkpoints/family_row.h"
#include "cases/files/about_file.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {

std::map<std::string, std::string_view> embedded_families();

namespace {

constexpr const char* kFamiliesVariable = "MOECHECK_FAMILIES";

}  // namespace

Families::Families(const Json& rows) {
  common_ = apply_row({}, rows.front());
  add_rows(Json::array_t(rows.begin() + 1, rows.end()));
}

Families Families::load() {
  static const Families built_in(parse_strict_json(embedded_families().at("families.json"), "families.json"));
  Families families = built_in;
  const char* path = std::getenv(kFamiliesVariable);
  if (path == nullptr || *path == '\0') return families;
  try {
    const Json rows = read_json_file(path);
    about_file(path, [&] { families.add_rows(items(rows, "a file of families")); });
  } catch (const InputError& error) {
    refuse("{}: {}", kFamiliesVariable, error.what());
  }
  return families;
}

void Families::add_rows(const Json::array_t& rows) {
  for (size_t index = 0; index < rows.size(); ++index) {
    try {
      check_row_members(rows[index]);
      const std::vector<std::string> types = names_in(rows[index], "model_types");
      if (types.empty()) refuse("it has no 'model_types'");
      for (const std::string& type : types) add_row(type, rows[index]);
    } catch (const InputError& error) {
      refuse("row {}: {}", index + 1, error.what());
    }
  }
}

void Families::add_row(const std::string& model_type, const Json& row) {
  Entry entry{.model_type = model_type,
              .when = members(member(row, "when"), "'when'"),
              .when_given = names_in(row, "when_given")};
  const auto has_type = [&](const Entry& other) { return same_name(other.model_type, model_type); };
  if (model_type.empty() && entry.is_unconditional())
    refuse("a row for files without a model_type needs 'when' or 'when_given'");
  if (row.contains("like")) {
    const auto* like = as<std::string>(member(row, "like"));
    if (like == nullptr) refuse("'like' must be one model_type");
    const Family* base = unconditional(*like);
    if (base == nullptr)
      refuse("'like' is '{}', which no earlier row has for a model_type", printable(*like));
    entry.family = std::make_shared<Family>(apply_row(*base, row));
  } else if (entry.is_unconditional() && std::ranges::any_of(entries_, has_type)) {
    for (Entry& known : entries_) {
      if (has_type(known)) known.family = std::make_shared<Family>(apply_row(*known.family, row));
    }
    return;
  } else {
    const Family* base = unconditional(model_type);
    entry.family = std::make_shared<Family>(apply_row(base != nullptr ? *base : common_, row));
  }
  if (entry.is_unconditional()) std::erase_if(entries_, has_type);
  entries_.push_back(std::move(entry));
}

const Family* Families::unconditional(std::string_view model_type) const {
  for (const Entry& entry : entries_) {
    if (entry.is_unconditional() && same_name(entry.model_type, model_type)) return entry.family.get();
  }
  return nullptr;
}

bool Families::Entry::fits(const Json& config) const {
  const auto has_value = [&](const auto& wanted) {
    const Json* value = find_key(config, wanted.first);
    return value != nullptr && same_value(*value, wanted.second);
  };
  return std::ranges::all_of(when, has_value) &&
         std::ranges::all_of(when_given, [&](const std::string& key) { return find_key(config, key); });
}

std::shared_ptr<const Family> Families::find(std::string_view model_type, const Json& config) const {
  std::set<std::string> known;
  for (size_t index = entries_.size(); index-- > 0;) {
    const Entry& entry = entries_[index];
    if (same_name(entry.model_type, model_type) && entry.fits(config)) return entry.family;
    if (!entry.model_type.empty() && entry.family->needs.empty()) known.insert(entry.model_type);
  }
  if (model_type.empty()) refuse("it has no 'model_type', so it is not a Hugging Face config.json");
  refuse(
      "the model_type '{}' is not supported; a case line can give its layer's shapes, or a file that {} "
      "names can describe it, as in docs/checkpoints.md (supported: {})",
      printable(model_type), kFamiliesVariable, join({known.begin(), known.end()}, ", "));
}

}  // namespace moecheck
