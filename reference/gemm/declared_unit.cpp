#include "reference/gemm/declared_unit.h"

#include <bit>
#include <charconv>
#include <set>

#include "reference/core/error.h"

namespace moecheck {
namespace {

// What a unit of an algorithm may declare. Lists of formats are in their canonical order.
struct Declarable {
  std::string_view name;
  UnitAlgorithm algorithm;
  UnitInputs inputs;        // those that it can take, and takes by default
  std::string_view fields;  // with commas
};

constexpr UnitInputs kDefaultFloats{&kBf16, &kFp16, &kE4m3, &kE5m2, &kE4m3Fnuz, &kE5m2Fnuz};
constexpr std::string_view kWidenedFields = "inputs,L,F,R,align,round,floor";
constexpr auto kDeclarable = std::to_array<Declarable>({
    {"truncated", UnitAlgorithm::Truncated, kDefaultFloats, "inputs,L,F,R,align,round,floor,scale_group"},
    {"widened_chained", UnitAlgorithm::WidenedChained, {&kE4m3, &kE5m2}, kWidenedFields},
    {"widened_late_add", UnitAlgorithm::WidenedLateAdd, {&kE4m3, &kE5m2}, kWidenedFields},
    {"grouped", UnitAlgorithm::Grouped, {&kE2m1}, "L,F,R,align,round,floor,scale_group"},
    {"pairwise", UnitAlgorithm::Pairwise, kDefaultFloats, "inputs,L"},
    {"round_down", UnitAlgorithm::RoundDown, kDefaultFloats, "inputs,L,F"},
    {"round_down_even_odd", UnitAlgorithm::RoundDownEvenOdd, kDefaultFloats, "inputs,L,F"},
    {"wrapping", UnitAlgorithm::Wrapping, {&kInt8}, "L"},
    {"saturating", UnitAlgorithm::Saturating, {&kInt8}, "L"},
});

const Declarable& rules_of(const MatrixUnit& unit) {
  const auto* rules = std::ranges::find(kDeclarable, unit.algorithm, &Declarable::algorithm);
  if (rules == kDeclarable.end()) refuse("{} has no fields", unit.name);
  return *rules;
}

bool has_field(const Declarable& rules, std::string_view field) {
  return std::ranges::count(split_list(rules.fields), field) > 0;
}

int default_result_bits(const MatrixUnit& unit) {
  return has_field(rules_of(unit), "R") ? std::min(unit.aligned_bits, kF32.mantissa_bits)
                                        : kF32.mantissa_bits;
}

// Only the truncated sum has a rule for e2m1 beside other formats, and only when it is asked for.
std::vector<const Format*> possible_inputs(const Declarable& rules) {
  std::vector<const Format*> formats(rules.inputs.begin(), std::ranges::find(rules.inputs, nullptr));
  if (rules.algorithm == UnitAlgorithm::Truncated) formats.push_back(&kE2m1);
  return formats;
}

std::string joined_names(std::span<const Format* const> formats, std::string_view separator) {
  std::vector<std::string> names;
  for (const Format* format : formats) {
    if (format != nullptr) names.emplace_back(format->name);
  }
  return join(names, separator);
}

void read_inputs(MatrixUnit& unit, std::string_view value) {
  const Declarable& rules = rules_of(unit);
  const std::vector<const Format*> possible = possible_inputs(rules);
  std::vector<const Format*> given;
  for (const std::string& name : split_list(value, '+')) {
    given.push_back(&find_format(name));
    if (std::ranges::count(possible, given.back()) == 0) {
      refuse("a {} unit can take {}, not {}", rules.name, joined_names(possible, ", "), given.back()->name);
    }
  }
  if (given.empty()) refuse("inputs needs formats joined by +, such as bf16+fp16");
  unit.inputs = {};
  std::ranges::copy_if(possible, unit.inputs.begin(),
                       [&](const Format* format) { return std::ranges::count(given, format) > 0; });
}

int read_integer(std::string_view field, std::string_view value, int lowest, int highest) {
  int number = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
  if (error != std::errc() || end != value.data() + value.size() || number < lowest || number > highest) {
    refuse("{} must be a whole number from {} to {}, not '{}'", field, lowest, highest, printable(value));
  }
  return number;
}

// `write` gives nothing for a value that need not be stated.
struct UnitField {
  std::string_view name;
  void (*read)(MatrixUnit&, std::string_view);
  std::string (*write)(const MatrixUnit&);
};

std::string unless_default(int value, int usual) { return value == usual ? "" : std::to_string(value); }
std::string unless_default(UnitRounding value) {
  return value == UnitRounding::Truncate ? "" : kUnitRoundingNames.name(value);
}

constexpr auto kUnitFields = std::to_array<UnitField>({
    {"inputs", read_inputs,
     [](const MatrixUnit& u) { return u.inputs == rules_of(u).inputs ? "" : joined_names(u.inputs, "+"); }},
    {"L", [](MatrixUnit& u, std::string_view v) { u.step = read_integer("L", v, 1, kLongestStep); },
     [](const MatrixUnit& u) { return std::to_string(u.step); }},
    {"F",
     [](MatrixUnit& u, std::string_view v) { u.aligned_bits = read_integer("F", v, 1, kMostAlignedBits); },
     [](const MatrixUnit& u) { return std::to_string(u.aligned_bits); }},
    {"R",
     [](MatrixUnit& u, std::string_view v) { u.result_bits = read_integer("R", v, 1, kF32.mantissa_bits); },
     [](const MatrixUnit& u) { return unless_default(u.result_bits, default_result_bits(u)); }},
    {"align", [](MatrixUnit& u, std::string_view v) { u.term_rounding = kUnitRoundingNames.parse(v); },
     [](const MatrixUnit& u) { return unless_default(u.term_rounding); }},
    {"round", [](MatrixUnit& u, std::string_view v) { u.result_rounding = kUnitRoundingNames.parse(v); },
     [](const MatrixUnit& u) { return unless_default(u.result_rounding); }},
    {"floor",
     [](MatrixUnit& u, std::string_view v) {
       u.exponent_floor = same_name(v, "none") ? kNoExponentFloor : read_integer("floor", v, -300, 0);
     },
     [](const MatrixUnit& u) { return unless_default(u.exponent_floor, kNoExponentFloor); }},
    {"scale_group",
     [](MatrixUnit& u, std::string_view v) {
       u.scale_group = read_integer("scale_group", v, 0, kLongestStep);
     },
     [](const MatrixUnit& u) { return unless_default(u.scale_group, 0); }},
});

// An algorithm gives a unit whose L and F are still 0.
MatrixUnit base_unit(std::string_view name) {
  std::vector<std::string> known;
  for (const MatrixUnit& unit : matrix_units()) {
    if (same_name(unit.name, name)) return unit;
    known.emplace_back(unit.name);
  }
  for (const Declarable& rules : kDeclarable) {
    if (same_name(rules.name, name)) return {.inputs = rules.inputs, .algorithm = rules.algorithm, .step = 0};
    known.emplace_back(rules.name);
  }
  refuse_unknown("matrix unit", printable(name), known);
}

void read_fields(MatrixUnit& unit, std::span<const std::string> items) {
  const Declarable& rules = rules_of(unit);
  std::set<std::string_view> given;
  for (const std::string_view item : items) {
    const size_t equals = item.find('=');
    if (equals == std::string_view::npos) refuse("'{}' must have the form field=value", printable(item));
    const UnitField& field = find_by_name(kUnitFields, item.substr(0, equals), "field");
    if (!has_field(rules, field.name)) {
      refuse("a {} unit has no field {}; it has {}", rules.name, field.name,
             join(split_list(rules.fields), ", "));
    }
    if (!given.insert(field.name).second) refuse("{} is given twice", field.name);
    field.read(unit, item.substr(equals + 1));
  }
  if (given.contains("F") && !given.contains("R")) unit.result_bits = default_result_bits(unit);
}

void check_complete(const MatrixUnit& unit) {
  using enum UnitAlgorithm;
  if (unit.step == 0) refuse("it needs L, the number of products in one step");
  if (unit.aligned_bits == 0 && has_field(rules_of(unit), "F")) {
    refuse("it needs F, the fraction bits that an aligned term keeps");
  }
  if (unit.algorithm == Pairwise && !std::has_single_bit(static_cast<unsigned>(unit.step))) {
    refuse("a pairwise unit's L must be a power of two");
  }
  if (unit.widens() && unit.step % 4 != 0) refuse("a widened unit's L must be a multiple of 4");
  if (unit.algorithm == RoundDownEvenOdd && unit.step % 2 != 0) refuse("L must be even to have two halves");
  if (unit.algorithm == Grouped && (unit.scale_group == 0 || unit.step % unit.scale_group != 0)) {
    refuse("a grouped unit needs a scale_group that divides L");
  }
}

}  // namespace

MatrixUnit parse_unit(std::string_view text) {
  const std::vector<std::string> items = split_list(text, '/');
  MatrixUnit unit = base_unit(items.empty() ? text : items.front());
  try {
    read_fields(unit, std::span(items).subspan(1));
    check_complete(unit);
  } catch (const InputError& error) {
    refuse("matrix unit '{}': {}", printable(text), error.what());
  }
  unit.name = {};
  unit.hardware = "not stated";
  unit.evidence = UnitEvidence::Declared;
  return unit;
}

std::string unit_text(const MatrixUnit& unit) {
  if (unit.software()) return std::string(unit.name);
  const Declarable& rules = rules_of(unit);
  std::string text(rules.name);
  for (const UnitField& field : kUnitFields) {
    const std::string value = has_field(rules, field.name) ? field.write(unit) : "";
    if (!value.empty()) text += fmt::format("/{}={}", field.name, value);
  }
  return text;
}

}  // namespace moecheck
