#include "reports/gate/pairing.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "reports/gate/names.h"

namespace moecheck {
namespace {

using DevicesByBackend = std::map<std::string, std::vector<Device>>;
using CaseKey = std::tuple<std::string_view, std::string_view, std::string_view>;  // backend, device, case
using ResultsByCase = std::map<CaseKey, std::vector<const Result*>>;

DevicesByBackend devices_in_use(const StoredRun& run) {
  std::set<std::pair<std::string, std::string>> used;
  for (const Result& result : run.results) used.emplace(result.backend, result.device);
  DevicesByBackend devices;
  for (const auto& [backend, name] : used) {
    const auto record = std::ranges::find(run.devices, name, &Device::name);
    devices[backend].push_back(record == run.devices.end() ? Device{.name = name} : *record);
  }
  return devices;
}

template <typename T>
bool agree_if_known(const T& a, const T& b) {
  return a == T{} || b == T{} || a == b;
}

bool is_same_name(const Device& a, const Device& b) { return folded_name(a.name) == folded_name(b.name); }

void pair_devices(const std::string& backend, std::vector<Device> before, std::vector<Device> after,
                  std::vector<DevicePair>& pairs) {
  const auto pair_where = [&](const auto& belong_together) {
    for (auto now = after.begin(); now != after.end();) {
      const auto then =
          std::ranges::find_if(before, [&](const Device& device) { return belong_together(device, *now); });
      if (then == before.end()) {
        ++now;
        continue;
      }
      pairs.push_back({backend, *then, *now, is_same_model(*then, *now)});
      before.erase(then);
      now = after.erase(now);
    }
  };
  pair_where(is_same_name);
  pair_where(is_same_model);
  pair_where([&](const Device&, const Device&) { return before.size() == 1 && after.size() == 1; });
}

ResultsByCase results_by_case(const StoredRun& run) {
  ResultsByCase results;
  for (const Result& result : run.results)
    results[{result.backend, result.device, result.case_line}].push_back(&result);
  return results;
}

// `bench` times a backend's default tactic alone, so when that changes, the new one answers for the old.
const Result* counterpart(const Result& result, const std::vector<const Result*>& before,
                          size_t results_now) {
  const auto same_tactic = std::ranges::find(before, result.tactic, &Result::tactic);
  if (same_tactic != before.end()) return *same_tactic;
  return before.size() == 1 && results_now == 1 ? before.front() : nullptr;
}

void add_lost(const Result& result, Pairing& pairing) {
  if (std::ranges::any_of(pairing.devices, [&](const DevicePair& pair) {
        return pair.backend == result.backend && pair.before.name == result.device;
      })) {
    pairing.lost.push_back(&result);
    return;
  }
  const auto lost = std::ranges::find_if(pairing.lost_devices, [&](const LostDevice& device) {
    return device.backend == result.backend && device.device == result.device;
  });
  if (lost == pairing.lost_devices.end()) {
    pairing.lost_devices.push_back({result.backend, result.device, 1});
  } else {
    ++lost->checked;
  }
}

}  // namespace

// Drivers rename a part, and give one name to several. A partition has its part's name and id, but fewer
// units.
bool is_same_model(const Device& a, const Device& b) {
  const bool same_part = is_same_name(a, b) || (!a.pci_id.empty() && a.pci_id == b.pci_id);
  return same_part && agree_if_known(a.pci_id, b.pci_id) && agree_if_known(a.arch, b.arch) &&
         agree_if_known(a.compute_units, b.compute_units);
}

Pairing pair_results(const StoredRun& baseline, const StoredRun& run) {
  Pairing pairing;
  DevicesByBackend devices_before = devices_in_use(baseline);
  for (const auto& [backend, devices] : devices_in_use(run))
    pair_devices(backend, devices_before[backend], devices, pairing.devices);

  ResultsByCase before = results_by_case(baseline);
  ResultsByCase after = results_by_case(run);
  std::set<std::pair<CaseKey, std::string_view>> answered;
  for (const Result& result : run.results) {
    ResultPair& pair = pairing.pairs.emplace_back(ResultPair{.after = &result});
    const auto device = std::ranges::find_if(pairing.devices, [&](const DevicePair& candidate) {
      return candidate.backend == result.backend && candidate.after.name == result.device;
    });
    if (device == pairing.devices.end()) continue;
    const CaseKey key{result.backend, device->before.name, result.case_line};
    pair.before =
        counterpart(result, before[key], after[{result.backend, result.device, result.case_line}].size());
    pair.same_model = device->same_model;
    if (pair.before != nullptr) answered.emplace(key, pair.before->tactic);
  }
  for (const Result& result : baseline.results) {
    if (was_checked(result) &&
        !answered.contains({{result.backend, result.device, result.case_line}, result.tactic}))
      add_lost(result, pairing);
  }
  return pairing;
}

}  // namespace moecheck
