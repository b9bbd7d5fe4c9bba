#include "reports/results_json.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "json/reader.h"
#include "reports/migration/results_0_1.h"
#include "reports/stored_outcome.h"

namespace moecheck {
namespace {

// Each stored type lists its keys once, in a `fields` function that a Writer and a Reader both walk.
// `always` keys are written even when empty, and must be there when read.
void fields(auto& visit, ErrorMap& map) {
  visit.always("rows", map.tensor_rows);
  visit.always("cols", map.tensor_cols);
  visit.always("cells", map.cells);
}

void fields(auto& visit, Diagnosis& diagnosis) {
  visit("stage", diagnosis.stage);
  visit("extent", diagnosis.extent);
  visit("example", diagnosis.example);
  visit("pattern", diagnosis.pattern);
  visit("known_fault", diagnosis.known_fault);
  visit("shrunk_case", diagnosis.shrunk_case);
  visit("replay", diagnosis.replay);
  visit("error_map", diagnosis.error_map);
}

void fields(auto& visit, IndexSet& set) {
  visit.always("count", set.count);
  visit.always("first", set.first);
  visit.always("last", set.last);
}

void fields(auto& visit, ErrorPlace& place) {
  visit.always("wrong", place.wrong);
  visit.always("compared", place.compared);
  visit("rows", place.rows);
  visit("experts", place.experts);
  visit("columns", place.columns);
}

void fields(auto& visit, ErrorSize& size) {
  visit("relative", size.relative);
  visit("times_bound", size.times_bound);
  visit("gain", size.gain);
  visit("not_finite", size.not_finite);
  visit("within_bound", size.within_bound);
}

void fields(auto& visit, ErrorPattern& pattern) {
  visit.always("kind", pattern.kind);
  visit("numbers", pattern.numbers);
}

void fields(auto& visit, KnownFault& fault) { visit.always("name", fault.name); }

void fields(auto& visit, Replay& replay) {
  visit("command", replay.command);
  visit("file", replay.file);
  visit("trial", replay.trial);
  visit("of_shrunk", replay.of_shrunk);
}

void fields(auto& visit, Recurrence& recurrence) {
  visit.always("wrong", recurrence.wrong);
  visit.always("calls", recurrence.calls);
}

void fields(auto& visit, Condition& condition) {
  visit.always("kind", condition.kind);
  visit.always("key", condition.key);
  visit("values", condition.values);
  visit("number", condition.number);
}

void fields(auto& visit, FailureGroup& group) {
  visit.always("failures", group.failures);
  visit.always("example", group.example);
  visit("culprit", group.culprit);
  visit("conditions", group.conditions);
  visit("passes", group.passes);
  visit("patterns", group.patterns);
  visit("recurrence", group.recurrence);
}

void fields(auto& visit, Failure& failure) {
  visit.always("kind", failure.kind);
  visit("property", failure.property);
  visit("call", failure.occasion.call);
  visit("count", failure.occasion.count);
  visit("rank", failure.rank);
  visit("stage", failure.stage);
  visit("tensor", failure.tensor);
  visit("place", failure.place);
  visit("size", failure.size);
  visit("patterns", failure.patterns);
  visit("error", failure.error);
  visit("output", failure.output);
  visit("fault", failure.known_fault);
  visit("fault_is_chance", failure.fault_is_chance);
  visit("culprit", failure.culprit);
  visit("recurrence", failure.recurrence);
  visit("group", failure.group);
  visit("replay", failure.replay);
}

void fields(auto& visit, MissedCheck& missed) {
  visit.always("check", missed.check);
  visit("reason", missed.reason);
  visit("refused", missed.refused);
}

void fields(auto& visit, Unmet& unmet) {
  visit.always("kind", unmet.kind);
  visit("backend", unmet.backend);
  visit("subject", unmet.subject);
  visit("count", unmet.count);
  visit("detail", unmet.detail);
}

void fields(auto& visit, StageTime& time) {
  visit.always("stage", time.stage);
  visit.always("median_us", time.median_us);
}

void fields(auto& visit, Measurement& measurement) {
  visit.always("median_us", measurement.median_us);
  visit.always("floor_us", measurement.floor_us);
  visit("flops", measurement.flops);
  visit("bytes", measurement.bytes);
  visit("link_bytes", measurement.link_bytes);
  visit("number_type", measurement.number_type);
  visit("samples_us", measurement.samples_us);
  visit("timer", measurement.timer);
  visit("graph", measurement.graph);
  visit("cold_cache", measurement.cold_cache);
  visit("clock_mhz", measurement.clock_mhz);
  visit("memory_clock_mhz", measurement.memory_clock_mhz);
  visit("throttled", measurement.throttled);
  visit("stages", measurement.stages);
}

void fields(auto& visit, Identified& identified) {
  visit("profile", identified.profile);
  visit("bound_before", identified.bound_before);
  visit("nearest", identified.nearest);
  visit("problem", identified.problem);
  visit("broke", identified.broke);
}

void fields(auto& visit, LoaderEffect& effect) {
  visit.always("error", effect.error);
  visit.always("error_without", effect.error_without);
}

void fields(auto& visit, OpenFit& fit) {
  visit("static_scale", fit.static_scale);
  visit.always("command", fit.command);
  visit.always("arguments", fit.arguments);
}

template <typename Visitor>
void fields(Visitor& visit, Result& result) {
  StoredOutcome stored = to_stored(result.outcome);
  visit.always("case", result.case_line);
  visit.always("backend", result.backend);
  visit.always("tactic", result.tactic);
  visit.always("device", result.device);
  visit("op", result.op);
  visit("scheme", result.scheme);
  visit("options", result.options);
  visit("group", result.group);
  visit("order", result.order);
  visit("answers", result.answers);
  visit.always("status", stored.status);
  visit.always("verdict", stored.verdict);
  visit("message", stored.message);
  visit("opt_in", stored.opt_in);
  visit("implementation", result.implementation);
  visit("config", result.config);
  visit.always("profile", result.profile);
  visit("declared", result.declared);
  visit("loader", result.loader);
  visit.always("output_hash", result.output_hash);
  visit("deterministic", result.deterministic);
  visit("rows", result.rows);
  visit.always("rows_checked", stored.evidence.rows);
  visit("elements_checked", stored.evidence.elements);
  visit.always("checks", result.checks);
  visit("missed_checks", result.missed_checks);
  visit("bound_width", stored.evidence.bound_width);
  visit("quantizers", result.quantizers);
  visit("open_fit", result.open_fit);
  visit("identified", result.identified);
  visit("failure", stored.failure);
  visit("diagnosis", stored.diagnosis);
  visit.inlined("median_us", result.measurement);
  if constexpr (Visitor::kReads) {
    if (is_failure(stored.status) && !stored.failure) stored.failure = failure_from_0_1(stored);
    result.outcome = from_stored(std::move(stored));
  }
}

void fields(auto& visit, Ceiling& ceiling) {
  visit.always("value", ceiling.value);
  visit("source", ceiling.source);
  visit("lower_bound", ceiling.lower_bound);
  visit("attained", ceiling.attained);
}

void fields(auto& visit, Device& device) {
  visit.always("name", device.name);
  visit("arch", device.arch);
  visit("driver", device.driver);
  visit("pci_id", device.pci_id);
  visit("compute_units", device.compute_units);
  visit("memory_bytes", device.memory_bytes);
  visit("accelerator", device.accelerator);
  visit("bandwidth", device.bandwidth);
  visit("link", device.link);
  visit("peaks", device.peaks);
}

void fields(auto& visit, BackendRecord& backend) {
  visit.always("name", backend.name);
  visit("version", backend.version);
  visit("device", backend.device);
  visit("problem", backend.problem);
  visit("file_hash", backend.file_hash);
  visit("loaded", backend.loaded);
}

template <typename Visitor>
void fields(Visitor& visit, StoredRun& run) {
  visit.always("version", run.version);
  visit("kind", run.kind);
  visit("command", run.command);
  visit("request", run.request);
  visit("label", run.label);
  visit("started", run.started);
  visit.always("host", run.host);
  visit("suite", run.suite);
  visit("ladder", run.ladder);
  visit.always("seed", run.seed);
  visit("required", run.required);
  visit("plan", run.plan);
  visit("shard", run.shard);
  visit("shards", run.shards);
  visit.always("complete", run.complete);
  visit("accepted", run.accepted);
  visit("named", run.named);
  std::vector<std::string> sentences;
  std::ranges::transform(run.unmet, std::back_inserter(sentences), unmet_text);
  visit("unmet", sentences);
  visit("shortfalls", run.unmet);
  visit("groups", run.groups);
  visit.always("backends", run.backends);
  visit.always("devices", run.devices);
  if constexpr (Visitor::kReads) complete_run_from_0_1(run, sentences);
}

template <typename T, template <typename...> class Template>
constexpr bool kIsA = false;
template <typename... Arguments, template <typename...> class Template>
constexpr bool kIsA<Template<Arguments...>, Template> = true;

// Every stored number is a count, a time or a rate. The writer keeps to that too, so that one bad reading
// from a device cannot make a whole run unreadable.
bool is_amount(double value) { return std::isfinite(value) && value >= 0; }

template <typename T>
bool has_value(const std::optional<T>& value) {
  return value.has_value();
}
bool has_value(const std::optional<double>& value) { return value && is_amount(*value); }

// Times keep 6 digits: past those lies the noise of converting ticks, which would be most of a file.
bool is_time_key(std::string_view key) { return key.ends_with("_us"); }

class Writer {
 public:
  static constexpr bool kReads = false;

  template <typename T>
  static std::string text_of(const T& value) {
    // fields() takes what a Reader could change; a Writer does not.
    return to_json_text(written("", const_cast<T&>(value)));
  }

  template <typename T>
  void always(std::string_view key, T& value) {
    object_[std::string(key)] = written(key, value);
  }

  template <typename T>
  void operator()(std::string_view key, T& value) {
    if (value != T{}) always(key, value);
  }

  template <typename T>
  void inlined(std::string_view /*first_key*/, std::optional<T>& value) {
    if (value) fields(*this, *value);
  }

 private:
  template <typename T>
  static Json written(std::string_view key, T& value) {
    if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, std::string>) {
      return value;
    } else if constexpr (std::is_integral_v<T>) {
      return std::max<T>(value, 0);
    } else if constexpr (std::is_same_v<T, double>) {
      return json_number(is_amount(value) ? value : 0, is_time_key(key) ? 6 : 17);
    } else if constexpr (std::is_enum_v<T>) {
      return name_of(value);
    } else if constexpr (kIsA<T, std::optional>) {
      return has_value(value) ? written(key, *value) : Json();
    } else if constexpr (kIsA<T, std::vector>) {
      Json::array_t list;
      list.reserve(value.size());
      for (auto& item : value) list.push_back(written(key, item));
      return list;
    } else if constexpr (kIsA<T, std::map>) {
      Json::object_t object;
      for (auto& [name, item] : value) object[name] = written(key, item);
      return object;
    } else {
      Writer writer;
      fields(writer, value);
      return std::move(writer.object_);
    }
  }

  Json::object_t object_;
};

template <typename T>
T& contents_of(Json& node, std::string_view wanted) {
  if (T* value = node.get_ptr<T*>()) return *value;
  refuse("{} is needed, not {}", wanted, printable(to_json_text(node), 40));
}

double read_amount(Json& node) {
  const double value = node.is_number() ? node.get<double>() : contents_of<double>(node, "a number");
  if (!is_amount(value)) refuse("it cannot be {}", value);
  return value;
}

// Some tools save 16 as 16.0.
int64_t read_count(Json& node) {
  const double value = read_amount(node);
  if (node.is_number_integer()) return node.get<int64_t>();
  if (value != std::floor(value) || value >= 0x1p63)
    refuse("a whole number below 2^63 is needed, not {}", value);
  return static_cast<int64_t>(value);
}

template <typename Enum>
Enum parse_name(const std::string& name) {
  std::string known;
  for (const Enum value : all_values(Enum{})) {
    if (name_of(value) == name) return value;
    known.append(known.empty() ? "" : ", ").append(name_of(value));
  }
  throw InputError(fmt::format("unknown value '{}'; it may be {}", name.substr(0, 60), known));
}

// Moves the strings out of the tree.
class Reader {
 public:
  static constexpr bool kReads = true;

  explicit Reader(Json& node) : members_(&contents_of<Json::object_t>(node, "an object")) {}

  template <typename T>
  static void read(Json& node, T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = contents_of<bool>(node, "true or false");
    } else if constexpr (std::is_integral_v<T>) {
      value = read_count(node);
    } else if constexpr (std::is_same_v<T, double>) {
      value = read_amount(node);
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = std::move(contents_of<std::string>(node, "text"));
    } else if constexpr (std::is_enum_v<T>) {
      value = parse_name<T>(contents_of<std::string>(node, "text"));
    } else if constexpr (kIsA<T, std::optional>) {
      if (!node.is_null()) read(node, value.emplace());
    } else if constexpr (kIsA<T, std::vector>) {
      read_items(contents_of<Json::array_t>(node, "a list"), value);
    } else if constexpr (kIsA<T, std::map>) {
      for (auto& [key, item] : contents_of<Json::object_t>(node, "an object")) read(item, value[key]);
    } else {
      Reader reader(node);
      fields(reader, value);
    }
  }

  template <typename T>
  void always(std::string_view key, T& value) {
    if (find(key) == nullptr) refuse("'{}' is missing", key);
    (*this)(key, value);
  }
  template <typename T>
  void operator()(std::string_view key, T& value) {
    try {
      if (Json* node = find(key)) read(*node, value);
    } catch (const InputError& error) {
      refuse("in '{}': {}", key, error.what());
    }
  }
  template <typename T>
  void inlined(std::string_view first_key, std::optional<T>& value) {
    if (find(first_key) != nullptr) fields(*this, value.emplace());
  }

 private:
  template <typename T>
  static void read_items(Json::array_t& items, std::vector<T>& values) {
    if constexpr (std::is_arithmetic_v<T>) values.reserve(items.size());
    try {
      for (Json& item : items) read(item, values.emplace_back());
    } catch (const InputError& error) {
      refuse("in item {}: {}", values.size(), error.what());
    }
  }

  Json* find(std::string_view key) const {
    const auto member = std::ranges::find(*members_, key, &JsonMember::first);
    return member != members_->end() ? &member->second : nullptr;
  }

  Json::object_t* members_;
};

Json parse_document(std::string_view text) {
  if (has_too_many_values(text)) refuse("it holds more than {} values", kMostResultValues);
  return parse_json(text, "", {.values = kMostResultValues, .takes_zeros = true});
}

// A run may come upon one case twice, but then in two places of its order.
void refuse_duplicates(const std::vector<Result>& results) {
  const auto identity = [](const Result* r) {
    return std::tie(r->order, r->case_line, r->backend, r->tactic, r->device);
  };
  std::vector<const Result*> sorted;
  sorted.reserve(results.size());
  for (const Result& result : results) sorted.push_back(&result);
  std::ranges::sort(sorted, {}, identity);
  if (const auto twice = std::ranges::adjacent_find(sorted, {}, identity); twice != sorted.end()) {
    refuse("it holds two results of {}/{} on '{}' for '{}'", (*twice)->backend, (*twice)->tactic,
           (*twice)->device, (*twice)->case_line);
  }
}

}  // namespace

// Each value but the first follows a mark.
bool has_too_many_values(std::string_view text) {
  const auto is_mark = [](char c) { return c == ',' || c == '[' || c == '{'; };
  return std::ssize(text) >= kMostResultValues && std::ranges::count_if(text, is_mark) >= kMostResultValues;
}

// A line for each result, so that two runs can be compared with diff.
std::string results_json(const StoredRun& run) {
  std::string text =
      fmt::format("{{\"format\":{},\n\"run\":{},\n\"results\":[", kResultsFormat, Writer::text_of(run));
  for (const Result& result : run.results)
    text.append(&result == run.results.data() ? "\n" : ",\n").append(result_json(result));
  return text + "\n]}\n";
}

std::string result_json(const Result& result) { return Writer::text_of(result); }

Result parse_result(std::string_view text) {
  Json document = parse_document(text);
  Result result;
  Reader::read(document, result);
  return result;
}

StoredRun parse_results(std::string_view text) {
  Json document = parse_document(text);
  Reader reader(document);
  int64_t format = 0;
  reader.always("format", format);
  if (format != kResultsFormat) {
    refuse("it has format {}, and this moecheck reads format {}", format, kResultsFormat);
  }
  StoredRun run;
  reader.always("run", run);
  reader.always("results", run.results);
  refuse_duplicates(run.results);
  return run;
}

}  // namespace moecheck
