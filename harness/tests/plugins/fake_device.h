#ifndef MOECHECK_TESTS_FAKE_DEVICE_H
#define MOECHECK_TESTS_FAKE_DEVICE_H

#include <moecheck/backend.h>

/* A device in host memory that is as strict as a real one: its addresses cannot be dereferenced, queued work
 * runs only when someone waits for it, and a capture forbids waiting. */
extern const moecheck_device fake_device;

typedef struct FakeWork {
  void (*function)(const struct FakeWork* work);
  void* memory[5];
  size_t number[4];
} FakeWork;

void fake_enqueue(FakeWork work);
void* fake_resolve(const void* device_address);
void fake_fault(void); /* every later service fails */
int fake_live_objects(void);
void* fake_newest_memory(void);

#endif
