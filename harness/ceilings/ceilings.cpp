#include "harness/ceilings/ceilings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "harness/ceilings/own_ceilings.h"
#include "reports/text.h"

namespace moecheck {
namespace {

Device replied_ceilings(const Params& reply) {
  Device device;
  const auto text = [&](const std::string& key, const char* fallback) {
    const auto found = reply.entries().find(key);
    return found == reply.entries().end() ? fallback : to_string(found->second);
  };
  for (const auto& [key, value] : reply.entries()) {
    const auto* rate = std::get_if<double>(&value);
    if (rate == nullptr || !std::isfinite(*rate) || *rate <= 0) continue;
    const std::string flag = text(key + ".lower_bound", "false");
    const Ceiling ceiling{*rate, text(key + ".source", "measured"), flag != "false" && flag != "0"};
    if (key == "bandwidth") device.bandwidth = ceiling;
    if (key == "link") device.link = ceiling;
    if (key.starts_with("peak.")) device.peaks[key.substr(key.find('.') + 1)] = ceiling;
  }
  return device;
}

void say_of(const Device& device, const std::string& text) {
  fmt::print("{}\n", plain_text(device.name + " " + text));
}

// One backend that can measure a device serves all that run on it. Returns those that offer no measurement.
std::vector<BackendUnderTest*> measure_device(Device& device,
                                              const std::vector<BackendUnderTest*>& backends) {
  std::vector<BackendUnderTest*> unable;
  for (BackendUnderTest* tested : backends) {
    if (has_ceilings(device)) break;
    const Ceilings reply = tested->backend->ceilings();
    if (reply.ok()) {
      fill_ceilings(device, replied_ceilings(reply.values));
    } else if (reply.is(Status::Unsupported)) {
      unable.push_back(tested);
    } else {
      say_of(device, "was not measured: " + reply.message());
    }
  }
  return unable;
}

// On an architecture that the table knows, nothing says that a backend uses the fastest instruction.
void take_own_ceilings(Run& run, BackendUnderTest& tested, const Hardware& hardware, Device& device) {
  Device own = own_ceilings(run, tested);
  const bool known = !device.arch.empty() && !sheets_named(hardware.built_in, device.arch).empty();
  for (auto& [type, peak] : own.peaks) peak.lower_bound = known;
  fill_ceilings(device, own);
}

}  // namespace

void find_ceilings(Run& run, const Hardware& hardware, Device& device) {
  std::vector<BackendUnderTest*> backends;
  for (BackendUnderTest& tested : run.backends()) {
    if (tested.backend->description().device.name == device.name) backends.push_back(&tested);
  }
  if (backends.empty() || has_ceilings(device)) return;
  const SheetMatch given = match_data_sheet(hardware.given, device);
  if (given.rated) {
    fill_ceilings(device, *given.rated);
  } else if (!hardware.given.rows.empty()) {
    say_of(device, "is not in the --hardware file. " + given.note);
  }
  const std::vector<BackendUnderTest*> unable = measure_device(device, backends);
  const SheetMatch sheet = match_data_sheet(hardware.built_in, device);
  if (sheet.rated) fill_ceilings(device, *sheet.rated);
  for (BackendUnderTest* tested : unable) {
    if (!has_ceilings(device)) take_own_ceilings(run, *tested, hardware, device);
  }
  if (!has_ceilings(device))
    say_of(device, "has no known ceilings, and so no floors; --hardware FILE can give them. " + sheet.note);
}

}  // namespace moecheck
