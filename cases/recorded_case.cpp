#include "cases/recorded_case.h"

#include "cases/collective.h"
#include "cases/files/about_file.h"
#include "cases/files/json.h"
#include "cases/files/vector_file.h"
#include "reference/core/error.h"
#include "reference/ops/ops.h"
#include "reference/ops/problem.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "1";
constexpr int64_t kLargestRowPadding = 1 << 20;

// A test vector also has keys that say how its outputs were computed.
void check_layer_keys(Params params) {
  std::vector<std::string> known = layer_parameter_names();
  known.insert(known.end(), {"op", "round", "combine", "unit", "interval", "scaling", "epilogue", "x_quant",
                             "act_quant", "weight_format"});
  for (const Params routing = params.under("routing."); const auto& [key, value] : routing.entries())
    params.erase("routing." + key);  // the router checks its own
  params.allow_only(known, "parameter");
}

// A test vector gives the router's keys without their prefix.
Params with_routing_prefix(Params routing) {
  routing.erase("op");
  routing.erase("ordered");
  Params params;
  params.merge(routing, "routing.");
  return params;
}

// A file's size bounds its work only if each row takes room.
void check_rows(const TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor.size() == 0 && tensor.dim(0) != 0) {
      refuse("the tensor '{}' has the shape {}, whose rows are empty", printable(name),
             to_string(tensor.shape()));
    }
  }
}

Problem problem_in(const VectorFile& file) {
  const bool is_vector = !file.metadata.contains("format") && !file.params.has("scheme");
  if (is_vector && file.op != "route" && file.op != "moe_layer") {
    refuse("it is a test vector of the op '{}', which backends do not run; 'moecheck verify' checks it",
           printable(file.op));
  }
  const Op op = kOpNames.parse(printable(file.op));
  check_rows(file.inputs);
  const bool bare_router = op == Op::Route && file.params.under("routing.").empty();
  Params params = bare_router ? with_routing_prefix(file.params) : file.params;
  params.set("op", kOpNames.name(op));
  if (op != Op::MoeLayer && params.has("ranks"))
    refuse("only a layer has ranks, and this is the op {}", kOpNames.name(op));
  Problem problem = read_problem(params, file.inputs);
  if (op == Op::MoeLayer) check_layer_keys(params);
  if (params.has("ranks")) check_collective(problem);
  output_types(problem);  // refuses tensors that do not fit
  return problem;
}

void read_options(const Params& options, Case& recorded) {
  options.allow_only({"lattice", "may_weigh_act", "probe", "row_padding", "sampled_rows"}, "case option");
  recorded.lattice = options.flag("lattice", false);
  recorded.probe = options.flag("probe", false);
  recorded.may_weigh_act = options.flag("may_weigh_act", false);
  recorded.row_padding = options.integer("row_padding", 0);
  if (recorded.row_padding < 0 || recorded.row_padding > kLargestRowPadding) {
    refuse("row_padding must be between 0 and {}, not {}", kLargestRowPadding, recorded.row_padding);
  }
  if (options.has("sampled_rows")) recorded.sampled_rows = options.integer("sampled_rows");
  if (recorded.sampled_rows.value_or(1) < 1) refuse("sampled_rows must be at least 1");
}

Params options_of(const Case& recorded) {
  Params options{{"lattice", recorded.lattice}, {"row_padding", recorded.row_padding}};
  if (recorded.probe) options.set("probe", true);
  if (recorded.may_weigh_act) options.set("may_weigh_act", true);
  if (recorded.sampled_rows) options.set("sampled_rows", *recorded.sampled_rows);
  return options;
}

std::string source_id(const fs::path& path) {
  std::error_code error;
  return fmt::format("file {} {} {}", fs::canonical(path, error).native(), fs::file_size(path, error),
                     fs::last_write_time(path, error).time_since_epoch().count());
}

}  // namespace

Case read_case_file(const fs::path& path) {
  return about_file(path, [&] {
    const VectorFile file = read_vector_file(path);
    // PyTorch's own tools write "pt" under this key.
    const auto format = file.metadata.find("format");
    if (format != file.metadata.end() && format->second != kFormat && format->second != "pt") {
      refuse("it has the case format '{}', and this moecheck reads format {}; use a newer one",
             printable(format->second), kFormat);
    }
    Case recorded{.line = path.native(), .weights_id = source_id(path), .problem = problem_in(file)};
    recorded.recorded = file.outputs;
    read_options(file.metadata_params("options"), recorded);
    return recorded;
  });
}

void write_case_file(const fs::path& path, const Case& recorded, const TensorMap& outputs,
                     const Params& judged) {
  TensorMap tensors = all_tensors(recorded.problem);
  Json output_names = Json::array();
  for (const auto& [name, tensor] : outputs) {
    if (tensor && tensors.emplace(name, tensor).second) output_names.push_back(name);
  }
  write_safetensors(path, tensors,
                    {{"format", std::string(kFormat)},
                     {"op", kOpNames.name(op_of(recorded.problem))},
                     {"params", to_json_text(to_params(recorded.problem))},
                     {"outputs", to_json_text(output_names)},
                     {"options", to_json_text(options_of(recorded))},
                     {"judged", to_json_text(judged)},
                     {"source", recorded.line}});
}

}  // namespace moecheck
