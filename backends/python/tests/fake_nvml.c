/* NVML for one GPU, whose reasons to slow down are in FAKE_NVML_REASONS. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(readability-identifier-naming) */
int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* address, void** device) {
  static int gpu;
  *device = &gpu;
  return strcmp(address, "0000:5d:00.0") != 0;
}

int nvmlDeviceGetClockInfo(void* device, int clock, unsigned* mhz) {
  *mhz = clock == 1 ? 1980 : 2619;
  return device == NULL;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void* device, uint64_t* reasons) {
  const char* text = getenv("FAKE_NVML_REASONS");
  *reasons = text ? strtoull(text, NULL, 0) : 0;
  return device == NULL;
}
/* NOLINTEND(readability-identifier-naming) */
