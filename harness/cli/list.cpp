#include "harness/cli/list.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "cases/models.h"
#include "cases/suite.h"
#include "harness/backend/worker_client.h"
#include "harness/store/hardware_file.h"
#include "reference/core/error.h"
#include "reference/gemm/matrix_unit.h"
#include "reference/layer/named_profiles.h"
#include "reference/layouts/weight_layout.h"
#include "reference/quantize/variant.h"
#include "reference/routing/named_routers.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

BackendDescription describe_backend(const std::string& name) {
  return WorkerClient(locate_backend(name), std::make_shared<WeightCache>()).description();
}

const std::vector<BackendDescription>& backend_descriptions() {
  static const std::vector<BackendDescription> descriptions = [] {
    std::vector<BackendDescription> found;
    std::vector<std::string> names = built_in_backends();
    std::ranges::move(adapter_backends(), std::back_inserter(names));
    found.reserve(names.size());
    for (const std::string& name : names) found.push_back(describe_backend(name));
    return found;
  }();
  return descriptions;
}

Table backends() {
  Table table{{"backend", "version", "tactics", "here"}};
  for (const BackendDescription& backend : backend_descriptions()) {
    const bool ready = backend.availability == Availability::Ready;
    table.push_back({backend.spec, backend.version,
                     backend.tactics_by_case ? "by case" : with_commas(std::ssize(backend.tactics)),
                     ready ? "runs on " + backend.device.name : "cannot run: " + backend.problem});
  }
  return table;
}

std::string backend_notes() {
  return "hip is built where there is ROCm. Its kernels for AMD's gfx942 and gfx950 are compiled, not run.\n"
         "On such a device, this settles them: moecheck check --backend hip --suite nightly\n";
}

Table devices() {
  Table table{{"device", "architecture", "driver", "backend"}};
  for (const BackendDescription& backend : backend_descriptions()) {
    if (backend.availability == Availability::Ready)
      table.push_back({backend.device.name, backend.device.arch, backend.device.driver, backend.spec});
  }
  return table;
}

Table tactics_of(const std::vector<BackendDescription>& backends) {
  Table table{{"backend", "tactic"}};
  for (const BackendDescription& backend : backends) {
    for (const std::string& tactic : backend.tactics)
      table.push_back({backend.spec, backend.tactics_by_case ? "(they depend on the case)" : tactic});
  }
  return table;
}

Table tactics() { return tactics_of(backend_descriptions()); }

std::string tactics_text(const std::string& name) {
  const BackendDescription backend = describe_backend(name);
  const bool ready = backend.availability == Availability::Ready;
  return text_table(tactics_of({backend})) +
         (ready ? ""
                : "It cannot run here, and may have other tactics where it can: " + backend.problem + "\n");
}

std::string describe(const Quantization& quantization) {
  std::string text(quantization.element->name);
  if (!quantization.scaled()) return text;
  text += fmt::format(", {} scale per ", quantization.scale->name);
  if (!quantization.blocked()) return text + (quantization.per_tensor() ? "tensor" : "row");
  if (quantization.block_rows > 1) text += fmt::format("{}x", quantization.block_rows);
  return text + std::to_string(quantization.block_cols) +
         (!quantization.global_scale    ? ""
          : quantization.global_per_row ? ", f32 per row"
                                        : ", f32 per tensor");
}

Table schemes() {
  Table table{{"scheme", "weights", "activations"}};
  for (const std::string& name : scheme_names()) {
    const Scheme scheme = find_scheme(name);
    table.push_back({name, describe(scheme.weights), describe(scheme.activations)});
  }
  std::vector<std::string> weights;
  std::vector<std::string> activations;
  for (const std::string& name : all_scheme_names()) {
    const Scheme scheme = find_scheme(name);
    if (!scheme.weights.scaled()) continue;
    if (!scheme.activations.scaled()) weights.emplace_back(weight_format_name(scheme));
    if (scheme.weights.zero_point) activations.emplace_back(activation_format_name(scheme));
  }
  table.push_back({"WEIGHTS_ACTIVATIONS", join(weights, " "), join(activations, " ")});
  table.push_back({"*_fnuz", "FP8 under f32 scales is e4m3fnuz"});
  return table;
}

Table profiles() {
  Table table{{"profile", "describes"}};
  for (const NamedProfileInfo& profile : named_profiles())
    table.push_back({profile.name, profile.description});
  return table;
}

Table units() {
  Table table{{"matrix unit", "evidence", "inputs", "hardware"}};
  for (const MatrixUnit& unit : matrix_units()) {
    table.push_back({std::string(unit.name), kEvidenceNames.name(unit.evidence), describe_inputs(unit),
                     std::string(unit.hardware)});
  }
  return table;
}

Table quantizers() {
  Table table{{"quantizer", "for", "source"}};
  for (const QuantizerVariant& variant : quantizer_variants()) {
    table.push_back({std::string(variant.name), to_string(variant.family), std::string(variant.source)});
  }
  return table;
}

Table routers() {
  Table table{{"router", "describes"}};
  for (const NamedRouter& router : named_routers())
    table.push_back({std::string(router.name), std::string(router.description)});
  return table;
}

Table layouts() {
  Table table{{"layout", "describes"}};
  for (const WeightLayoutInfo& layout : weight_layouts()) table.push_back({layout.name, layout.description});
  return table;
}

Table models() {
  Table table{{"model", "experts", "top_k", "hidden", "intermediate", "shared", "released as"}};
  for (const Model& model : model_presets()) {
    table.push_back({model.name, std::to_string(model.experts), std::to_string(model.router.top_k),
                     std::to_string(model.hidden), std::to_string(model.intermediate),
                     model.shared_intermediate > 0 ? std::to_string(model.shared_intermediate) : "-",
                     model.scheme});
  }
  return table;
}

Table suites() {
  Table table{{"suite", "cases", "holds"}};
  for (const std::string& name : suite_names()) {
    const Suite suite = load_suite(name);
    table.push_back({name, with_commas(std::ssize(suite.cases())), suite.description});
  }
  return table;
}

struct Topic {
  std::string_view name;
  Table (*table)();
  bool shown_by_default = true;
  std::string (*notes)() = nullptr;

  std::string text() const { return text_table(table()) + (notes != nullptr ? notes() : ""); }
};

constexpr std::array<Topic, 12> kTopics{{{"backends", backends, true, backend_notes},
                                         {"devices", devices},
                                         {"hardware", hardware_rows, false, hardware_notes},
                                         {"tactics", tactics, false},
                                         {"schemes", schemes},
                                         {"profiles", profiles},
                                         {"units", units},
                                         {"quantizers", quantizers, false},
                                         {"routers", routers, false},
                                         {"layouts", layouts, false},
                                         {"models", models},
                                         {"suites", suites}}};

}  // namespace

std::vector<std::string> list_topics() {
  std::vector<std::string> names;
  names.reserve(kTopics.size());
  for (const Topic& topic : kTopics) names.emplace_back(topic.name);
  return names;
}

ExitCode run_list(const std::string& topic, const std::string& name) {
  if (!name.empty()) {
    const bool is_suite = same_name(topic, "suites");
    if (!is_suite && !same_name(topic, "tactics"))
      refuse("only 'list suites' and 'list tactics' take a name");
    fmt::print("{}", is_suite ? suite_text(name) : tactics_text(name));
  } else if (!topic.empty()) {
    fmt::print("{}", find_by_name(kTopics, topic, "topic").text());
  } else {
    std::vector<std::string> others;
    for (const Topic& each : kTopics) {
      if (each.shown_by_default) {
        fmt::print("{}\n", each.text());
      } else {
        others.emplace_back(each.name);
      }
    }
    fmt::print("More: moecheck list {}\n", join(others, "|"));
  }
  return ExitCode::Passed;
}

}  // namespace moecheck
