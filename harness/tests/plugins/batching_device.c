#include "batching_device.h"

#include <stdlib.h>

enum { FILL_MICROSECONDS = 45 };

static double now_us;
static double default_stream_free_us;
static FakeWork waiting; /* on the default stream, until that is free */
static int allocations;
static uintptr_t pinned_begin;
static uintptr_t pinned_end;

static int misbehaves(const char* how) {
  const char* asked = getenv("MISBEHAVE_TRANSFER");
  return asked && strcmp(asked, how) == 0;
}

static double end_of_default_stream(void) {
  return default_stream_free_us > now_us ? default_stream_free_us : now_us;
}

static moecheck_status wait_on_clock(void* instance, void* stream) {
  const char* latency = getenv("MISBEHAVE_LATENCY");
  now_us = stream ? now_us + (latency ? strtod(latency, NULL) : 1) : end_of_default_stream();
  if (waiting.function && now_us >= default_stream_free_us) {
    waiting.function(&waiting);
    waiting.function = NULL;
  }
  return fake_device.synchronize(instance, stream);
}

void batching_enqueue_on_default_stream(FakeWork work) { waiting = work; }
int batching_allocations(void) { return allocations; }

/* The scratch memory of a hold-up is more than the fake device has, and is never touched here. */
static moecheck_status count_and_allocate(void* instance, size_t bytes, void** memory) {
  ++allocations;
  return fake_device.allocate(instance, bytes == 128 << 20 ? 1 : bytes, memory);
}

/* With transfer(), only a hold-up needs it. */
static moecheck_status fill(void* instance, void* memory, uint8_t value, size_t bytes, void* stream) {
  if (!stream) default_stream_free_us = end_of_default_stream() + FILL_MICROSECONDS;
  return MOECHECK_OK;
}

static moecheck_status record_on_clock(void* instance, void* event, void* stream) {
  *(double*)event = stream ? now_us : end_of_default_stream();
  return MOECHECK_OK;
}

static moecheck_status allocate_pinned(void* instance, size_t bytes, void** memory) {
  if (posix_memalign(memory, 256, bytes) != 0) return MOECHECK_ERROR;
  pinned_begin = (uintptr_t)*memory;
  pinned_end = pinned_begin + bytes;
  return MOECHECK_OK;
}

static void deallocate_pinned(void* instance, void* memory) { free(memory); }

static int is_staged(const moecheck_span* span) {
  const uintptr_t host = (uintptr_t)span->host;
  return host >= pinned_begin && host + span->bytes <= pinned_end &&
         (host - (uintptr_t)span->device) % 16 == 0;
}

static moecheck_status transfer(void* instance, const moecheck_span* spans, size_t count,
                                int32_t* as_expected, void* stream) {
  const moecheck_status status = wait_on_clock(instance, stream);
  *as_expected = 1;
  /* Backwards, since any order is allowed. */
  while (count-- > 0) {
    const moecheck_span* span = &spans[count];
    uint8_t* memory = fake_resolve(span->device);
    if (span->action <= MOECHECK_TO_HOST && !is_staged(span)) abort();
    if (span->action == MOECHECK_TO_DEVICE) memcpy(memory, span->host, span->bytes);
    if (span->action == MOECHECK_TO_HOST && !misbehaves("mute")) memcpy(span->host, memory, span->bytes);
    if (span->action == MOECHECK_FILL) memset(memory, span->value, span->bytes);
    const size_t compared = span->action == MOECHECK_EXPECT ? span->bytes - misbehaves("blind") : 0;
    for (size_t i = 0; i < compared; ++i) *as_expected &= memory[i] == span->value;
  }
  return status;
}

const moecheck_device* batching_device(void) {
  static moecheck_device device;
  device = fake_device;
  device.allocate = count_and_allocate;
  device.synchronize = wait_on_clock;
  device.fill = fill;
  device.record_event = record_on_clock;
  device.allocate_pinned = allocate_pinned;
  device.deallocate_pinned = deallocate_pinned;
  device.transfer = transfer;
  return &device;
}
