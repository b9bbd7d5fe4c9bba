#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include "reports/gate/rules.h"
#include "reports/text.h"

namespace moecheck {
namespace {

void quote_if_changed(GateFinding::Quotes& quotes, const char* label, const std::string& before,
                      const std::string& after) {
  if (before != after) quotes.emplace_back(label, from_to(before, after));
}

void add_change(const std::string& subject, GateFinding::Quotes quotes, GateReport& report) {
  if (!quotes.empty())
    report.findings.push_back(
        {.kind = GateFinding::Kind::Change, .subject = subject, .quotes = std::move(quotes)});
}

std::string model_of(const Device& device) {
  std::string text = device.name;
  for (const std::string& part :
       {device.arch, device.pci_id,
        device.compute_units > 0 ? counted(device.compute_units, "compute unit") : ""}) {
    if (!part.empty()) text += ", " + part;
  }
  return text;
}

BackendRecord record_of(const StoredRun& run, const std::string& backend) {
  const auto record = std::ranges::find(run.backends, backend, &BackendRecord::name);
  return record == run.backends.end() ? BackendRecord{} : *record;
}

// CI services hand out whichever processor is free. But one accelerator does not vouch for another, and a
// processor is what a backend falls back on when its accelerator is gone.
GateFinding other_model(const DevicePair& pair) {
  const bool matters = pair.before.accelerator || pair.after.accelerator;
  return {matters ? GateFinding::Kind::Obstacle : GateFinding::Kind::Change,
          pair.backend,
          matters ? "it ran on another model of device, which needs a baseline of its own"
                  : "it ran on another processor or number of threads, so its bits are not compared",
          {{"baseline", model_of(pair.before)}, {"run", model_of(pair.after)}}};
}

void compare_tactics_and_profiles(const Pairing& pairing, GateReport& report) {
  std::map<std::pair<std::string, GateFinding::Quotes::value_type>, int64_t> counts;
  for (const ResultPair& pair : pairing.pairs) {
    if (pair.before == nullptr || !was_checked(*pair.before) || !was_checked(*pair.after)) continue;
    for (const auto& change : changes_in(pair)) ++counts[{pair.after->backend, change}];
  }
  for (const auto& [key, count] : counts)
    report.findings.push_back(
        {GateFinding::Kind::Change, key.first, "in " + counted(count, "result"), {key.second}});
}

}  // namespace

std::string from_to(const std::string& before, const std::string& after) {
  return fmt::format("{} -> {}", before.empty() ? "(none)" : before, after.empty() ? "(none)" : after);
}

GateFinding::Quotes changes_in(const ResultPair& pair) {
  GateFinding::Quotes quotes;
  quote_if_changed(quotes, "tactic", pair.before->tactic, pair.after->tactic);
  quote_if_changed(quotes, "profile", pair.before->profile, pair.after->profile);
  return quotes;
}

void compare_setups(const StoredRun& baseline, const StoredRun& run, const Pairing& pairing,
                    GateReport& report) {
  for (const DevicePair& pair : pairing.devices) {
    if (!pair.same_model) report.findings.push_back(other_model(pair));
    const BackendRecord before = record_of(baseline, pair.backend);
    const BackendRecord after = record_of(run, pair.backend);
    GateFinding::Quotes quotes;
    quote_if_changed(quotes, "library version", before.version, after.version);
    quote_if_changed(quotes, "library file", before.file_hash, after.file_hash);
    quote_if_changed(quotes, "driver", pair.before.driver, pair.after.driver);
    if (pair.same_model) quote_if_changed(quotes, "device name", pair.before.name, pair.after.name);
    add_change(pair.backend + " on " + pair.after.name, std::move(quotes), report);
  }
  compare_tactics_and_profiles(pairing, report);
  GateFinding::Quotes quotes;
  quote_if_changed(quotes, "version", baseline.version, run.version);
  if (!is_fuzz(run)) {
    quote_if_changed(quotes, "suite", baseline.suite, run.suite);
    quote_if_changed(quotes, "seed", std::to_string(baseline.seed), std::to_string(run.seed));
  }
  add_change("moecheck", std::move(quotes), report);
}

}  // namespace moecheck
