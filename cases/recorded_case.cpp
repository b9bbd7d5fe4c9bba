#include "cases/recorded_case.h"

#include "cases/collective.h"
#include "cases/files/about_file.h"
#include "cases/files/json.h"
#include "cases/files/text_encoding.h"
#include "cases/files/vector_file.h"
#include "reference/layer/layer_spec.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "1";
constexpr int64_t kLargestRowPadding = 1 << 20;

// Complete, and without the keys by which a test vector says how its outputs were computed.
Params layer_params(const Problem& problem) {
  Params complete = to_params(layer_spec(problem));
  if (const Params& given = problem.params; given.has("ranks")) {
    complete.merge(collective_params(given.integer("ranks"), kSpreadNames.parse(given.text("spread", "even")),
                                     kPlacementNames.parse(given.text("placement", "linear"))));
  }
  std::vector<std::string> known{"round",         "combine",    "unit",        "interval",
                                 "scaling",       "epilogue",   "x_quant",     "act_quant",
                                 "weight_format", "group_size", "shared_fused"};
  for (const auto& [key, value] : complete.entries()) known.push_back(key);
  for (const char* optional : {"limit", "capacity", "shared_scheme"}) {
    if (!complete.has(optional)) known.emplace_back(optional);
  }
  problem.params.allow_only(known, "parameter");
  return complete;
}

// A test vector gives the router's keys without their prefix.
Params route_params(const Problem& problem) {
  Params routing = problem.params;
  routing.erase("op");
  routing.erase("ordered");
  const Tensor weight = problem.find("router_weight");
  Params params{{"op", "route"},
                {"experts", weight ? weight.dim(0) : require_tensor(problem.inputs, "logits").dim(-1)}};
  params.merge(to_params(router_from_params(routing)), "routing.");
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

Problem read_problem(const VectorFile& file) {
  const bool is_vector = !file.metadata.contains("format") && !file.params.has("scheme");
  if (is_vector && file.op != "route" && file.op != "moe_layer") {
    refuse("it is a test vector of the op '{}', which backends do not run; 'moecheck verify' checks it",
           printable(file.op));
  }
  const Op op = kOpNames.parse(printable(file.op));
  check_rows(file.inputs);
  Problem problem = make_problem(file.params, file.inputs);
  problem.params.set("op", kOpNames.name(op));
  if (op == Op::MoeLayer) problem.params = layer_params(problem);
  if (op == Op::Route && problem.params.under("routing.").empty()) problem.params = route_params(problem);
  if (problem.params.has("ranks")) check_collective(problem);
  output_types(problem);  // refuses tensors that do not fit
  return problem;
}

void read_options(const Params& options, Case& recorded) {
  options.allow_only({"lattice", "row_padding", "sampled_rows"}, "case option");
  recorded.lattice = options.flag("lattice", false);
  recorded.row_padding = options.integer("row_padding", 0);
  if (recorded.row_padding < 0 || recorded.row_padding > kLargestRowPadding) {
    refuse("row_padding must be between 0 and {}, not {}", kLargestRowPadding, recorded.row_padding);
  }
  if (options.has("sampled_rows")) recorded.sampled_rows = options.integer("sampled_rows");
  if (recorded.sampled_rows.value_or(1) < 1) refuse("sampled_rows must be at least 1");
}

Params options_of(const Case& recorded) {
  Params options{{"lattice", recorded.lattice}, {"row_padding", recorded.row_padding}};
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
    Case recorded{.line = path.native(), .weights_id = source_id(path), .problem = read_problem(file)};
    recorded.recorded = file.outputs;
    read_options(file.metadata_params("options"), recorded);
    return recorded;
  });
}

void write_case_file(const fs::path& path, const Case& recorded, const TensorMap& outputs) {
  TensorMap tensors = all_tensors(recorded.problem);
  Json::Array output_names;
  for (const auto& [name, tensor] : outputs) {
    if (tensor && tensors.emplace(name, tensor).second) output_names.push_back({name});
  }
  write_safetensors(path, tensors,
                    {{"format", std::string(kFormat)},
                     {"op", kOpNames.name(op_of(recorded.problem))},
                     {"params", to_json_text(recorded.problem.params)},
                     {"outputs", to_json_text(Json{std::move(output_names)})},
                     {"options", to_json_text(options_of(recorded))},
                     {"source", recorded.line}});
}

}  // namespace moecheck
