#include "harness/ceilings/ceilings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "reports/text.h"

namespace moecheck {
namespace {

std::string measure_ceilings(Backend& backend, Device& device) {
  const Ceilings ceilings = backend.ceilings();
  if (!ceilings.ok()) return ceilings.message;
  for (const auto& [key, value] : ceilings.values.entries()) {
    const auto* rate = std::get_if<double>(&value);
    if (rate == nullptr || !std::isfinite(*rate) || *rate <= 0) continue;
    const auto source = ceilings.values.entries().find(key + ".source");
    const Ceiling ceiling{*rate,
                          source == ceilings.values.entries().end() ? "measured" : to_string(source->second)};
    if (key == "bandwidth") device.bandwidth = ceiling;
    if (key.starts_with("peak.")) device.peaks[key.substr(key.find('.') + 1)] = ceiling;
  }
  return device.bandwidth && !device.peaks.empty() ? "" : "it gave no bandwidth or no peak";
}

}  // namespace

// One backend that can measure a device serves all that run on it.
void find_ceilings(Session& session) {
  std::map<std::string, std::string> obstacles;
  for (Subject& subject : session.subjects()) {
    Device& device = *std::ranges::find(session.log().run().devices,
                                        subject.backend.description().device.name, &Device::name);
    if (!device.bandwidth) obstacles[device.name] = measure_ceilings(subject.backend, device);
  }
  for (const auto& [device, obstacle] : obstacles) {
    if (!obstacle.empty())
      fmt::print("{}\n",
                 plain_text(fmt::format("{} has no ceilings, and so no floors: {}", device, obstacle)));
  }
}

}  // namespace moecheck
