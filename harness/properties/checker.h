// Makes the further calls of the properties, and compares each with the first.
#pragma once

#include <span>

#include "harness/backend/protocol/row_distance.h"
#include "harness/properties/properties.h"
#include "harness/properties/variants.h"

namespace moecheck {

struct PropertyCall {
  std::string property;
  Occasion occasion;
  bool same_bits = false;  // as claimed. Otherwise rows that differ go to the verdict
};

// A row of a result that is not as in the first call.
struct ChangedRow {
  int64_t row = 0;
  double distance = 0;  // relative
};

// The few that moved most, ascending: the reference need see no more to tell rounding from a fault.
std::vector<int64_t> farthest_rows(std::vector<ChangedRow> changed);
std::vector<int64_t> farthest_rows(const Tensor& first, const Tensor& second);

// After a breach, its members do nothing.
class PropertyChecker {
 public:
  explicit PropertyChecker(const FirstCall& first) : first_(first) {}

  const FirstCall& first() const { return first_; }
  bool holds() const { return !report_.breach; }
  PropertyReport take_report();

  // Each returns whether the call was made, and was right.
  bool run(const PropertyCall& probe, const Variant& variant, RunOptions options = {});
  bool replay(const PropertyCall& probe, const Variant& variant);
  bool capture(const PropertyCall& probe);
  bool repeat_often(const PropertyCall& probe);
  // As run(), but a backend that cannot make this kind of call has missed nothing.
  bool run_if_able(const PropertyCall& probe, const Variant& variant, RunOptions options);
  // This one acts after a breach too.
  void release_graph(const PropertyCall& probe);

  // For a property that compares in its own way. Nothing if the call was refused or failed.
  std::optional<TensorMap> outputs_of(const PropertyCall& probe, const Case& test, RunOptions options = {});
  // Whether the verdict finds those rows right; it may also be unable to tell.
  bool judge(const PropertyCall& probe, const Case& test, const TensorMap& outputs,
             const std::vector<int64_t>& rows);
  void note(const std::string& check);

 private:
  std::optional<TensorMap> take_outputs(const PropertyCall& probe, const Case& test, RunResult result);
  bool compare(const PropertyCall& probe, const Variant& variant, TensorMap outputs);
  void miss(const PropertyCall& probe, const Outcome& outcome);
  void fail(const PropertyCall& probe, Breach breach);

  const FirstCall& first_;
  PropertyReport report_;
};

}  // namespace moecheck
