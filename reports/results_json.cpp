#include "reports/results_json.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace moecheck {
namespace {

using Json = nlohmann::ordered_json;

// Each stored type lists its keys once, in a `fields` function that a Writer and a Reader both walk.
// `always` keys are written even when empty, and must be there when read.
template <typename Visitor>
void fields(Visitor& visit, ErrorMap& map) {
  visit.always("rows", map.tensor_rows);
  visit.always("cols", map.tensor_cols);
  visit.always("cells", map.cells);
}

template <typename Visitor>
void fields(Visitor& visit, Diagnosis& diagnosis) {
  visit("stage", diagnosis.stage);
  visit("extent", diagnosis.extent);
  visit("example", diagnosis.example);
  visit("pattern", diagnosis.pattern);
  visit("known_fault", diagnosis.known_fault);
  visit("shrunk_case", diagnosis.shrunk_case);
  visit("replay", diagnosis.replay);
  visit("error_map", diagnosis.error_map);
}

template <typename Visitor>
void fields(Visitor& visit, StageTime& time) {
  visit.always("stage", time.stage);
  visit.always("median_us", time.median_us);
}

template <typename Visitor>
void fields(Visitor& visit, Measurement& measurement) {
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

template <typename Visitor>
void fields(Visitor& visit, OpenFit& fit) {
  visit("static_scale", fit.static_scale);
  visit.always("command", fit.command);
  visit.always("arguments", fit.arguments);
}

template <typename Visitor>
void fields(Visitor& visit, Result& result) {
  visit.always("case", result.case_line);
  visit.always("backend", result.backend);
  visit.always("tactic", result.tactic);
  visit.always("device", result.device);
  visit("op", result.op);
  visit("scheme", result.scheme);
  visit("group", result.group);
  visit("order", result.order);
  visit.always("status", result.status);
  visit.always("verdict", result.verdict);
  visit("message", result.message);
  visit.always("profile", result.profile);
  visit("declared", result.declared);
  visit.always("output_hash", result.output_hash);
  visit("deterministic", result.deterministic);
  visit("rows", result.rows);
  visit.always("rows_checked", result.rows_checked);
  visit("elements_checked", result.elements_checked);
  visit.always("checks", result.checks);
  visit("bound_width", result.bound_width);
  visit("quantizers", result.quantizers);
  visit("open_fit", result.open_fit);
  visit("diagnosis", result.diagnosis);
  visit.inlined("median_us", result.measurement);
}

template <typename Visitor>
void fields(Visitor& visit, Ceiling& ceiling) {
  visit.always("value", ceiling.value);
  visit("source", ceiling.source);
  visit("lower_bound", ceiling.lower_bound);
}

template <typename Visitor>
void fields(Visitor& visit, Device& device) {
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

template <typename Visitor>
void fields(Visitor& visit, BackendRecord& backend) {
  visit.always("name", backend.name);
  visit("version", backend.version);
  visit("device", backend.device);
  visit("problem", backend.problem);
  visit("file_hash", backend.file_hash);
}

template <typename Visitor>
void fields(Visitor& visit, Run& run) {
  visit.always("version", run.version);
  visit("kind", run.kind);
  visit("command", run.command);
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
  visit("unmet", run.unmet);
  visit.always("backends", run.backends);
  visit.always("devices", run.devices);
}

template <typename T, template <typename...> class Template>
constexpr bool kIsA = false;
template <typename... Arguments, template <typename...> class Template>
constexpr bool kIsA<Template<Arguments...>, Template> = true;

template <typename T>
constexpr bool kIsScalar = std::is_arithmetic_v<T> || std::is_same_v<T, std::string>;

struct Writer {
  Json object = Json::object();

  template <typename T>
  static Json write(T& value) {
    if constexpr (kIsScalar<T>) {
      return value;
    } else if constexpr (std::is_enum_v<T>) {
      return name_of(value);
    } else if constexpr (kIsA<T, std::optional>) {
      return value ? write(*value) : Json();
    } else if constexpr (kIsA<T, std::vector>) {
      Json items = Json::array();
      for (auto& item : value) items.push_back(write(item));
      return items;
    } else if constexpr (kIsA<T, std::map>) {
      Json members = Json::object();
      for (auto& [key, item] : value) members[key] = write(item);
      return members;
    } else {
      Writer writer;
      fields(writer, value);
      return std::move(writer.object);
    }
  }

  template <typename T>
  void always(const char* key, T& value) {
    object[key] = write(value);
  }
  template <typename T>
  void operator()(const char* key, T& value) {
    if (value != T{}) always(key, value);
  }
  template <typename T>
  void inlined(const char* /*first_key*/, std::optional<T>& value) {
    if (value) fields(*this, *value);
  }
};

template <typename Enum>
Enum parse_name(const std::string& name) {
  for (const Enum value : all_values(Enum{})) {
    if (name_of(value) == name) return value;
  }
  throw ResultsError(fmt::format("unknown value '{}'", name));
}

struct Reader {
  const Json& object;

  template <typename T>
  static void read(const Json& json, T& value) {
    if constexpr (kIsScalar<T>) {
      json.get_to(value);
    } else if constexpr (std::is_enum_v<T>) {
      value = parse_name<T>(json.get<std::string>());
    } else if constexpr (kIsA<T, std::optional>) {
      if (!json.is_null()) read(json, value.emplace());
    } else if constexpr (kIsA<T, std::vector>) {
      for (const Json& item : json.get_ref<const Json::array_t&>()) read(item, value.emplace_back());
    } else if constexpr (kIsA<T, std::map>) {
      for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) read(item, value[key]);
    } else {
      Reader reader{json};
      fields(reader, value);
    }
  }

  template <typename T>
  void always(const char* key, T& value) {
    if (!object.contains(key)) throw ResultsError(fmt::format("'{}' is missing", key));
    try {
      read(object.at(key), value);
    } catch (const std::exception& error) {
      throw ResultsError(fmt::format("in '{}': {}", key, error.what()));
    }
  }
  template <typename T>
  void operator()(const char* key, T& value) {
    if (object.contains(key)) always(key, value);
  }
  template <typename T>
  void inlined(const char* first_key, std::optional<T>& value) {
    if (object.contains(first_key)) fields(*this, value.emplace());
  }
};

std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json parse_document(std::string_view text) {
  static constexpr int kDeepest = 32;
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kDeepest) throw ResultsError(fmt::format("it is nested more than {} deep", kDeepest));
    return true;
  };
  try {
    return Json::parse(text, limit_depth, true, true);
  } catch (const Json::exception& error) {
    throw ResultsError(fmt::format("it is not JSON, or is cut off: {}", error.what()));
  }
}

}  // namespace

// A line for each result, so that two runs can be compared with diff.
std::string results_json(const Run& run) {
  Run& walked = const_cast<Run&>(run);  // fields() takes what a Reader could change; a Writer does not
  std::string text = fmt::format("{{\"format\":{},\n\"run\":{},\n\"results\":[", kResultsFormat,
                                 dump(Writer::write(walked)));
  for (Result& result : walked.results) {
    text += (&result == walked.results.data() ? "\n" : ",\n") + dump(Writer::write(result));
  }
  return text + "\n]}\n";
}

std::string result_json(Result result) { return dump(Writer::write(result)); }

Result parse_result(std::string_view text) {
  Result result;
  Reader::read(parse_document(text), result);
  return result;
}

Run parse_results(std::string_view text) {
  const Json document = parse_document(text);
  Reader reader{document};
  int64_t format = 0;
  reader.always("format", format);
  if (format != kResultsFormat) {
    throw ResultsError(
        fmt::format("it has format {}, and this moecheck reads format {}", format, kResultsFormat));
  }
  Run run;
  reader.always("run", run);
  reader.always("results", run.results);
  return run;
}

}  // namespace moecheck
