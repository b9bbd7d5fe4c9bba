#include "backends/faulty/fault.h"

#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {
namespace {

bool always(const Call& /*call*/) { return true; }

std::vector<Fault> gather_faults() {
  std::vector<Fault> faults;
  const auto add = [&](std::string_view stage, const std::vector<Fault>& table, bool shipped = true) {
    for (Fault fault : table) {
      fault.stage = stage;
      fault.shipped = shipped;
      // A router has no scheme, and the data path has cases in only some.
      fault.in_each_scheme =
          !shipped && stage != "invented" && stage != kDataPathStage && fault.culprit != Culprit::Routing;
      faults.push_back(fault);
    }
  };
  add("routing", routing_faults());
  add("quantization", quantization_faults());
  add("layout", layout_faults());
  add("activation", activation_faults());
  add("combine", combine_faults());
  add("ranks", rank_faults());
  add("overflow", overflow_faults());
  add("memory", memory_faults());
  add("claims", claim_faults());
  add(kDataPathStage, data_path_faults(), false);
  add("precision", precision_faults(), false);
  add("sizes", size_faults(), false);
  add("state", state_faults(), false);
  add("invented", invented_faults(), false);
  return faults;
}

}  // namespace

const std::vector<Fault>& all_faults() {
  static const std::vector<Fault> faults = gather_faults();
  return faults;
}

const std::vector<Fault>& controls() {
  static const std::vector<Fault> table{
      {.name = "none", .description = "no fault", .applies = always},
      {.name = "none-claimed", .description = "no fault", .applies = always, .claim = Claim::All}};
  return table;
}

const Fault& control_for(const Fault& fault) { return controls().at(fault.claim == Claim::None ? 0 : 1); }

}  // namespace moecheck::faulty
