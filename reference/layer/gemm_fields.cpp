#include "reference/layer/gemm_fields.h"

#include <algorithm>
#include <charconv>

#include "reference/core/error.h"
#include "reference/core/field_text.h"

namespace moecheck {
namespace {

constexpr int64_t kMostSplits = 1024;
constexpr int64_t kLargestField = 1 << 24;
constexpr EnumNames<bool, 2> kSplitOrderNames{"split_order", {"ascending", "descending"}};
constexpr EnumNames<bool, 2> kScaleDtypeNames{"scale_dtype", {"f32", "layer"}};

struct StreamKField {
  const char* name;
  int64_t StreamK::* member;
  int64_t least = 1;
};
constexpr auto kStreamKFields = std::to_array<StreamKField>({{"m", &StreamK::m},
                                                             {"n", &StreamK::n},
                                                             {"k", &StreamK::k},
                                                             {"blocks", &StreamK::blocks},
                                                             {"raster", &StreamK::raster},
                                                             {"short_wave", &StreamK::short_wave, 0},
                                                             {"least", &StreamK::least},
                                                             {"multiple", &StreamK::multiple}});

StreamK read_stream_k(const std::string& text) {
  const Params fields = read_fields(text, "stream_k");
  StreamK schedule;
  for (const auto& entry : fields.entries())
    schedule.*find_by_name(kStreamKFields, entry.first, "field of stream_k").member =
        fields.integer(entry.first);
  for (const StreamKField& field : kStreamKFields) {
    if (schedule.*field.member < field.least || schedule.*field.member > kLargestField)
      refuse("stream_k needs {}, from {} to {}", field.name, field.least, kLargestField);
  }
  return schedule;
}

Params stream_k_fields(const StreamK& schedule) {
  Params fields;
  for (const StreamKField& field : kStreamKFields) fields.set(field.name, schedule.*field.member);
  return fields;
}

std::vector<int64_t> read_cuts(const Params& params) {
  std::vector<int64_t> cuts;
  if (!params.has("cuts")) return cuts;
  for (const std::string& item : split_list(to_string(params.entries().at("cuts")))) {
    int64_t cut = 0;
    const auto [end, error] = std::from_chars(item.data(), item.data() + item.size(), cut);
    if (error != std::errc() || end != item.data() + item.size() || cut <= (cuts.empty() ? 0 : cuts.back()))
      refuse("cuts must be whole numbers above 0, in ascending order, and '{}' is not", item);
    cuts.push_back(cut);
  }
  return cuts;
}

void read_splits(const Params& params, GemmArithmetic& gemm) {
  gemm.cuts = read_cuts(params);
  gemm.splits = params.integer("splits", std::ssize(gemm.cuts) + 1);
  gemm.narrow_splits = params.flag("narrow_splits", false);
  gemm.interleave = params.integer("interleave", 0);
  gemm.last_part_first = kSplitOrderNames.parse(params.text("split_order", "ascending"));
  if (params.has("stream_k")) gemm.stream_k = read_stream_k(params.text("stream_k"));
  if (gemm.splits < 1 || gemm.splits > kMostSplits)
    refuse("splits must be between 1 and {}, not {}", kMostSplits, gemm.splits);
  if (gemm.interleave < 0 || gemm.interleave > kLargestField)
    refuse("interleave must be between 0 and {}, not {}", kLargestField, gemm.interleave);
  if (std::ranges::count(std::array{!gemm.cuts.empty(), gemm.interleave != 0, gemm.stream_k.has_value()},
                         true) > 1)
    refuse("cuts, interleave and stream_k each say how a GEMM is split; give only one");
  if (!gemm.cuts.empty() && gemm.splits != std::ssize(gemm.cuts) + 1)
    refuse("these cuts make {} parts, not the {} of splits", gemm.cuts.size() + 1, gemm.splits);
  if ((gemm.interleave != 0 || gemm.stream_k) && gemm.splits == 1)
    refuse("interleave and stream_k need splits: the most parts that a sum may have");
}

}  // namespace

bool read_gemm(const Params& profile, std::string_view prefix, GemmArithmetic& gemm) {
  Params params = profile;
  params.merge(profile.under(prefix));
  read_splits(params, gemm);
  const std::string_view unit = find_unit(params.text("unit", "exact")).name;
  const Scaling scaling = kScalingNames.parse(params.text("scaling", unit == "exact" ? "exact" : "none"));
  gemm.rounds_scales = kScaleDtypeNames.parse(params.text("scale_dtype", "f32"));
  const int64_t interval = params.integer("interval", 0);
  if (interval < 0) refuse("interval must not be negative, as {} is", interval);
  if (!params.has("unit")) return false;
  gemm.unit = unit;
  gemm.scaling = scaling;
  gemm.interval = interval;
  return true;
}

Params gemm_params(const GemmArithmetic& gemm, bool open) {
  Params params;
  if (!open)
    params = {
        {"unit", gemm.unit}, {"interval", gemm.interval}, {"scaling", kScalingNames.name(gemm.scaling)}};
  if (gemm.rounds_scales) params.set("scale_dtype", kScaleDtypeNames.name(true));
  if (gemm.splits == 1) return params;
  params.merge({{"splits", gemm.splits}, {"narrow_splits", gemm.narrow_splits}});
  std::string cuts;
  for (const int64_t cut : gemm.cuts) cuts += (cuts.empty() ? "" : ",") + std::to_string(cut);
  if (!cuts.empty()) params.set("cuts", cuts);
  if (gemm.interleave != 0) params.set("interleave", gemm.interleave);
  if (gemm.stream_k)
    params.set("stream_k", changed_fields(stream_k_fields(*gemm.stream_k), stream_k_fields({})).substr(1));
  if (gemm.last_part_first) params.set("split_order", kSplitOrderNames.name(true));
  return params;
}

GemmArithmetic with_splits_of(const GemmArithmetic& gemm, GemmArithmetic other) {
  other.unit = gemm.unit;
  other.interval = gemm.interval;
  other.scaling = gemm.scaling;
  other.rounds_scales = gemm.rounds_scales;
  return other;
}

}  // namespace moecheck
