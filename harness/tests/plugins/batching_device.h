#ifndef MOECHECK_TESTS_BATCHING_DEVICE_H
#define MOECHECK_TESTS_BATCHING_DEVICE_H

#include "fake_device.h"

/* The fake device with transfer(), and with a default stream that runs beside the others on a simulated
 * clock. MISBEHAVE_LATENCY is the microseconds that a transfer takes. MISBEHAVE_TRANSFER may be "blind",
 * which skips the last expected byte, or "mute", which brings nothing back. */
const moecheck_device* batching_device(void);

void batching_enqueue_on_default_stream(FakeWork work);
int batching_allocations(void);

#endif
