#include "harness/cli/timer.h"

#include "harness/bench/measure.h"
#include "harness/ceilings/ceilings.h"

namespace moecheck {

const Device& Timer::rated_device(const BackendUnderTest& tested) {
  Device& device = run_.device_of(tested);
  if (rated_.insert(device.name).second) find_ceilings(run_, hardware_, device);
  return device;
}

void Timer::time_if_passed(const BackendUnderTest& tested, const Case& test, Examination& examination) {
  if (examination.result.status() == Status::Pass && !examination.refused)
    measure(run_.examiner(), *tested.backend, test, rated_device(tested), options_, examination);
}

}  // namespace moecheck
