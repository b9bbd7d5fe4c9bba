#include "cases/checkpoints/quant_config.h"

#include "cases/files/about_file.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

bool is_in_folder(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path, error));
}

bool rule_holds(const QuantRule& rule, const LinearNames& names) {
  return (names.routed || !rule.routed_only) && (!rule.modules || rule.modules->holds(names));
}

LinearFormat apply_rules(const QuantRules& rules, const LinearNames& names) {
  const QuantRule* chosen = nullptr;
  for (const QuantRule& rule : rules) {
    if (chosen != nullptr && !rule.ties_with_previous) break;
    if (!rule_holds(rule, names)) continue;
    if (chosen != nullptr && chosen->format != rule.format) {
      refuse("its quantization gives '{}' two formats, {} and {}", names.stored.linears.front(),
             to_string(chosen->format), to_string(rule.format));
    }
    chosen = &rule;
  }
  return chosen != nullptr ? chosen->format : LinearFormat{};
}

// A layer has one set of static scales and one choice of zero points: the routed experts'.
void check_shared_format(const LinearFormat& routed, const LinearFormat& shared) {
  if (shared == routed || shared.scheme.empty()) return;
  if (!routed.other_activations.empty() || !shared.other_activations.empty())
    return;  // the caller's to refuse
  const bool takes_routed_scales =
      routed.static_scales && find_scheme(shared.scheme).activations.takes_static_scale();
  if (shared.static_scales || takes_routed_scales ||
      (find_scheme(shared.scheme).weights.zero_point && shared.zero_points != routed.zero_points)) {
    refuse("a layer cannot have its routed experts in {} and its shared expert in {}", to_string(routed),
           to_string(shared));
  }
}

}  // namespace

std::string to_string(const LinearFormat& format) {
  if (!format.unsupported.empty()) return "an unsupported format";
  if (format.scheme.empty()) return "16 bits";
  if (!format.other_activations.empty())
    return fmt::format("{} weights with {}", weight_format_name(find_scheme(format.scheme)),
                       format.other_activations);
  std::string words = format.scheme;
  const Scheme usual = find_scheme(format.scheme);
  if (format.group_size != 0 &&
      (format.group_size != usual.group_size() || usual.weights.scale == usual.dtype))
    words += fmt::format(" group_size={}", format.group_size);
  if (format.zero_points) words += " zero_points=true";
  if (format.static_scales && !usual.activations.global_scale) words += " scales=static";
  return words;
}

QuantConfig::QuantConfig(const Json& root, const Json& text, const std::filesystem::path& folder,
                         const Family& family)
    : family_(&family),
      wrapped_(&root != &text || scalar_members(root).text("model_type", "").ends_with("_text")) {
  const ExpertDtype expert_dtype{
      scalar_members(text).text("expert_dtype", scalar_members(root).text("expert_dtype", "")),
      family.usually_fp4};
  says_fp4_ = same_name(expert_dtype.stated, "fp4");
  bool covers_modelopt_file = false;
  const auto add = [&](const char* name, const Json& config) {
    if (members(config, name).empty()) return;
    sources_.push_back({name, read_quant_rules(config, expert_dtype)});
    // Where ModelOpt has quantized an FP8 checkpoint again, its own file tells only of what it changed.
    const Params keys = scalar_members(config);
    covers_modelopt_file |= same_name(keys.text("quant_method", ""), "fp8") &&
                            (keys.has("quant_algo") || keys.has("moe_quant_algo"));
  };
  add("'quantization_config'", member(root, "quantization_config"));
  if (&root != &text) add("'text_config.quantization_config'", member(text, "quantization_config"));
  if (const auto path = folder / "hf_quant_config.json"; !covers_modelopt_file && is_in_folder(path)) {
    about_file(path, [&] {
      const Json file = read_json_file(path);
      const Json& config = member(file, "quantization").is_null() ? file : member(file, "quantization");
      if (member(config, "quant_algo").is_null()) refuse("it has no 'quant_algo'");
      add("hf_quant_config.json", config);
    });
  }
  if (!sources_.empty()) return;
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (is_in_folder(folder / name))
      refuse("its quantization is in {}, which is not read; copy that into 'quantization_config'", name);
  }
  if (!expert_dtype.stated.empty() && !says_fp4_)
    refuse("'expert_dtype' is '{}', but there is no 'quantization_config'", printable(expert_dtype.stated));
}

LinearFormat QuantConfig::format_of(const LinearNames& names) const {
  LinearFormat format = apply_rules(sources_.front().rules, names);
  if (!format.unsupported.empty()) return format;
  for (const Source& source : std::span(sources_).subspan(1)) {
    if (const LinearFormat other = apply_rules(source.rules, names); other != format) {
      refuse("{} has '{}' in {}, but {} has it in {}; keep the one that describes the weights",
             sources_.front().name, names.stored.linears.front(), to_string(format), source.name,
             to_string(other));
    }
  }
  return format;
}

bool QuantConfig::quantizes_experts(int64_t layer) const {
  return !sources_.empty() && format_of(linear_names(*family_, wrapped_, {layer, 0, 1})) != LinearFormat{};
}

LinearFormat QuantConfig::common_format(const Model& model, int64_t layer, bool shared) const {
  if (sources_.empty()) return {};
  std::optional<LinearFormat> common;
  std::string first;
  for (int64_t expert = 0; expert < (shared ? 1 : model.experts); ++expert) {
    for (size_t projection = model.activation.gated ? 0 : 1; projection < 3; ++projection) {
      const LinearNames names = linear_names(
          *family_, wrapped_, {layer, shared ? std::nullopt : std::optional(expert), projection});
      const LinearFormat format = format_of(names);
      const std::string& name = names.stored.linears.front();
      if (!format.unsupported.empty()) refuse("for '{}', {}", name, format.unsupported);
      if (!common) std::tie(common, first) = std::pair(format, name);
      if (format != *common) {
        refuse("its quantization has '{}' in {} but '{}' in {}; a fused layer needs one format for them",
               first, to_string(*common), name, to_string(format));
      }
    }
  }
  return *common;
}

LayerFormats QuantConfig::formats(const Model& model, int64_t layer) const {
  LayerFormats formats{common_format(model, layer, false)};
  if (model.shared_intermediate > 0) {
    formats.shared = common_format(model, layer, true);
    check_shared_format(formats.routed, *formats.shared);
  }
  // The key outlives both dequantizing a model and quantizing only its attention.
  if (says_fp4_ && formats.routed.scheme.empty()) formats.routed.may_be_fp4 = true;
  return formats;
}

}  // namespace moecheck
