#include "reports/roofline.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "reports/case_names.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr double kWidth = 760;
constexpr double kPlotLeft = 64;
constexpr double kPlotRight = 740;
constexpr double kPlotTop = 44;
constexpr double kPlotBottom = 404;
constexpr double kTera = 1e12;

// Okabe and Ito's palette, which colour-blind readers can tell apart.
constexpr std::array<std::string_view, 7> kColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                                   "#e69f00", "#56b4e9", "#000000"};
constexpr std::array<std::string_view, 6> kMarkers{"m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
                                                   "m-4-4h8v8h-8z",
                                                   "m0-5l5 9h-10z",
                                                   "m0-6l5 6l-5 6l-5-6z",
                                                   "m0 5l5-9h-10z",
                                                   "m-2-5h4v3h3v4h-3v3h-4v-3h-3v-4h3z"};
constexpr std::string_view kSwatch = "m-6-3h12v6h-12z";

struct Point {
  double intensity = 0;
  double tflops = 0;
  std::string label;
  std::string model;   // gives its colour
  std::string kernel;  // with the scheme; gives its marker
};

// Whole decades, mapped to pixels.
struct LogAxis {
  int first = 0;
  int last = 0;
  double start = 0;
  double end = 0;

  static LogAxis covering(double low, double high, double start, double end) {
    const int first = static_cast<int>(std::floor(std::log10(low) + 0.05));
    return {first, std::max(first + 1, static_cast<int>(std::ceil(std::log10(high)))), start, end};
  }
  double pixel(double value) const {
    return start + (std::log10(value) - first) / (last - first) * (end - start);
  }
  double lowest() const { return std::pow(10.0, first); }
};

std::string label(double x, double y, std::string_view anchor, const std::string& text,
                  std::string_view style = "") {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\" {}>{}</text>\n", x, y, anchor, style,
                     escape_markup(text));
}

std::string grid(const LogAxis& x, const LogAxis& y) {
  std::string svg;
  for (int decade = x.first; decade <= x.last; ++decade) {
    const double value = std::pow(10.0, decade);
    svg += fmt::format("<path d=\"M{:.1f} {}V{}\" stroke=\"#ddd\"/>", x.pixel(value), kPlotTop, kPlotBottom);
    svg += label(x.pixel(value), kPlotBottom + 18, "middle", fmt::format("{:g}", value));
  }
  for (int decade = y.first; decade <= y.last; ++decade) {
    const double value = std::pow(10.0, decade);
    svg += fmt::format("<path d=\"M{} {:.1f}H{}\" stroke=\"#ddd\"/>", kPlotLeft, y.pixel(value), kPlotRight);
    svg += label(kPlotLeft - 8, y.pixel(value) + 4, "end", fmt::format("{:g}", value));
  }
  svg += label((kPlotLeft + kPlotRight) / 2, kPlotBottom + 38, "middle",
               "FLOP per byte of weights in use, input and output");
  return svg + label(-(kPlotTop + kPlotBottom) / 2, 16, "middle", "TFLOP/s", "transform=\"rotate(-90)\"");
}

// `peaks` holds the number types that share each peak, in TFLOP/s.
std::string roofs(const LogAxis& x, const LogAxis& y, double bandwidth,
                  const std::map<double, std::string>& peaks) {
  const double start = std::max(x.lowest(), y.lowest() / bandwidth);
  std::string svg;
  for (const auto& [peak, types] : peaks) {
    svg += fmt::format(
        "<path d=\"M{:.1f} {:.1f}L{:.1f} {:.1f}H{}\" fill=\"none\" stroke=\"#333\" stroke-width=\"1.5\"/>",
        x.pixel(start), y.pixel(start * bandwidth), x.pixel(peak / bandwidth), y.pixel(peak), kPlotRight);
    svg += label(kPlotRight - 4, y.pixel(peak) - 6, "end", fmt::format("{} {:.4g} TFLOP/s", types, peak));
  }
  const double middle = std::sqrt(start * peaks.begin()->first / bandwidth);
  return svg + label(x.pixel(middle) - 10, y.pixel(middle * bandwidth) - 8, "end",
                     fmt::format("{:.4g} GB/s", bandwidth * 1000));
}

std::string marker(std::string_view shape, std::string_view colour, double x, double y,
                   const std::string& title) {
  return fmt::format(
      "<path d=\"M{:.1f} {:.1f}{}\" fill=\"{}\" fill-opacity=\"0.75\"><title>{}</title></path>\n", x, y,
      shape, colour, escape_markup(title));
}

// The points, and under the plot a column of the models' colours and one of the kernels' markers. Returns
// where that legend ends.
double add_points(std::string& svg, const std::vector<Point>& points, const LogAxis& x, const LogAxis& y) {
  std::set<std::string> models;
  std::set<std::string> kernels;
  for (const Point& point : points) {
    models.insert(point.model);
    kernels.insert(point.kernel);
  }
  const auto style_of = [](const auto& styles, const std::set<std::string>& names, const std::string& name) {
    return styles[std::distance(names.begin(), names.find(name)) % styles.size()];
  };
  for (const Point& point : points)
    svg += marker(style_of(kMarkers, kernels, point.kernel), style_of(kColours, models, point.model),
                  x.pixel(point.intensity), y.pixel(point.tflops), point.label);
  const auto add_entry = [&](std::string_view shape, std::string_view colour, double left, double& bottom,
                             const std::string& name) {
    bottom += 20;
    svg += marker(shape, colour, left + 6, bottom - 4, name) + label(left + 18, bottom, "start", name);
  };
  double models_end = kPlotBottom + 42;
  double kernels_end = models_end;
  for (const std::string& model : models)
    add_entry(kSwatch, style_of(kColours, models, model), kPlotLeft, models_end, model);
  for (const std::string& kernel : kernels)
    add_entry(style_of(kMarkers, kernels, kernel), "#555", kPlotLeft + 380, kernels_end, kernel);
  return std::max(models_end, kernels_end);
}

struct Limit {
  std::string name;
  double seconds = 0;
};

std::optional<Limit> tightest_limit(const Device& device, const Measurement& work) {
  const auto usable = [](const std::optional<Ceiling>& ceiling) {
    return ceiling && ceiling->value > 0 && !ceiling->lower_bound;
  };
  const auto peak = device.peaks.find(work.number_type);
  if (peak == device.peaks.end() || !usable(peak->second) || !usable(device.bandwidth)) return std::nullopt;
  return std::ranges::max({Limit{"memory", work.bytes / device.bandwidth->value},
                           Limit{work.number_type, work.flops / peak->second.value},
                           Limit{"link", usable(device.link) ? work.link_bytes / device.link->value : 0}},
                          {}, &Limit::seconds);
}

}  // namespace

std::string multiplying_type(const Device& device, const std::vector<std::string>& number_types) {
  const auto found = std::ranges::find_if(
      number_types, [&](const std::string& type) { return device.peaks.contains(type); });
  return found == number_types.end() ? number_types.at(0) : *found;
}

std::optional<double> floor_us(const Device& device, const Measurement& work) {
  const std::optional<Limit> limit = tightest_limit(device, work);
  return limit ? std::optional(1e6 * limit->seconds) : std::nullopt;
}

std::optional<double> undercut_floor_us(const Device& device, const Measurement& work) {
  // A measured ceiling is a little low on a GPU, and can be far too low on a host that others share.
  const double margin = device.accelerator ? 2 : 4;
  const auto time_us = [](double amount, const Ceiling& ceiling) {
    return ceiling.value > 0 && !ceiling.lower_bound && !ceiling.attained ? 1e6 * amount / ceiling.value : 0;
  };
  const auto peak = device.peaks.find(work.number_type);
  const double floor =
      std::max(peak != device.peaks.end() ? time_us(work.flops, peak->second) : 0,
               work.cold_cache && device.bandwidth ? time_us(work.bytes, *device.bandwidth) : 0);
  return margin * work.median_us < floor ? std::optional(floor) : std::nullopt;
}

std::string limit_of(const Device& device, const Measurement& work) {
  return tightest_limit(device, work).value_or(Limit{}).name;
}

std::string roofline_svg(const StoredRun& run, const Device& device) {
  std::vector<Point> points;
  std::set<std::string> types;
  for (const Result& result : run.results) {
    if (result.device != device.name || !result.measurement) continue;
    const Measurement& m = *result.measurement;
    const std::optional<double> floor = floor_us(device, m);
    if (!floor || m.flops <= 0 || m.bytes <= 0 || m.median_us <= 0) continue;
    types.insert(m.number_type);
    points.push_back({m.flops / m.bytes, m.flops / m.median_us * 1e-6,
                      fmt::format("{}\n{}: {:.1f} µs, {}% of roofline", result.case_line, subject_of(result),
                                  m.median_us, percent_figure(*floor / m.median_us)),
                      place_of_case(result).model, subject_of(result) + " " + result.scheme});
  }
  if (points.empty()) return "";

  const double bandwidth = device.bandwidth->value / kTera;
  std::map<double, std::string> peaks;
  for (const std::string& type : types) {
    std::string& sharing = peaks[device.peaks.at(type).value / kTera];
    sharing += (sharing.empty() ? "" : ", ") + type;
  }
  const double top = peaks.rbegin()->first;
  Point low{peaks.begin()->first / bandwidth / 2, top};
  Point high{2 * top / bandwidth, 1.3 * top};
  for (const Point& point : points) {
    low = {std::min(low.intensity, point.intensity), std::min(low.tflops, point.tflops)};
    high = {std::max(high.intensity, point.intensity), std::max(high.tflops, point.tflops)};
  }
  constexpr double kRoomForRoofNames = 5;
  const LogAxis x =
      LogAxis::covering(low.intensity, kRoomForRoofNames * high.intensity, kPlotLeft, kPlotRight);
  const LogAxis y = LogAxis::covering(low.tflops / 1.2, high.tflops, kPlotBottom, kPlotTop);

  std::string body = label(kPlotLeft, 24, "start", device.name, "font-size=\"16\" font-weight=\"600\"") +
                     grid(x, y) + roofs(x, y, bandwidth, peaks);
  const double bottom = add_points(body, points, x, y);
  return fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {} {}\" role=\"img\" aria-label=\"Roofline of "
      "{}\" "
      "font-family=\"system-ui,sans-serif\" font-size=\"13\" fill=\"#222\">\n"
      "<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}</svg>\n",
      kWidth, bottom + 14, escape_markup(device.name), body);
}

}  // namespace moecheck
