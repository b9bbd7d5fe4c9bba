#include "fake_device.h"

#include <stdlib.h>

enum { MOST_QUEUED = 64, MEMORY_LIMIT = 64 << 20, KERNEL_MICROSECONDS = 7 };

typedef struct Queue {
  FakeWork items[MOST_QUEUED];
  size_t count;
} Queue;

static Queue pending;
static Queue* capturing;
static const char* error;
static double now_us;
static int live_objects;
static void* newest_memory;

/* Device addresses have their top bit set. */
static void* flip(const void* address) {
  return (void*)((uintptr_t)address ^ (uintptr_t)1 << 63); /* NOLINT(performance-no-int-to-ptr) */
}

void* fake_resolve(const void* device_address) { return flip(device_address); }
void fake_fault(void) { error = "an illegal memory access"; }
int fake_live_objects(void) { return live_objects; }
void* fake_newest_memory(void) { return newest_memory; }

void fake_enqueue(FakeWork work) {
  Queue* target = capturing ? capturing : &pending;
  if (target->count == MOST_QUEUED) abort();
  target->items[target->count++] = work;
}

static moecheck_status synchronize(void* instance, void* stream) {
  if (capturing) error = "waiting is not permitted during a capture";
  for (size_t i = 0; i < pending.count && !error; ++i) {
    pending.items[i].function(&pending.items[i]);
    now_us += KERNEL_MICROSECONDS;
  }
  pending.count = 0;
  return error ? MOECHECK_ERROR : MOECHECK_OK;
}

static moecheck_status create_object(void* instance, void** object) {
  ++live_objects;
  *object = calloc(1, sizeof(Queue));
  return MOECHECK_OK;
}

static void destroy_object(void* instance, void* object) {
  --live_objects;
  free(object);
}

static moecheck_status allocate(void* instance, size_t bytes, void** memory) {
  if (bytes > MEMORY_LIMIT || posix_memalign(memory, 256, bytes) != 0) return MOECHECK_ERROR;
  ++live_objects;
  newest_memory = *memory;
  *memory = flip(*memory);
  return MOECHECK_OK;
}

static void deallocate(void* instance, void* memory) { destroy_object(instance, flip(memory)); }

static moecheck_status copy(void* instance, void* to, const void* from, size_t bytes, int32_t direction,
                            void* stream) {
  const int to_device = direction == MOECHECK_TO_DEVICE;
  const moecheck_status status = synchronize(instance, stream);
  memcpy(to_device ? flip(to) : to, to_device ? from : flip(from), bytes);
  return status;
}

static const char* last_error(void* instance) { return error ? error : "out of memory"; }

static void stamp(const FakeWork* work) {
  now_us -= KERNEL_MICROSECONDS; /* events take no time */
  *(double*)work->memory[0] = now_us + KERNEL_MICROSECONDS;
}

static moecheck_status record_event(void* instance, void* event, void* stream) {
  fake_enqueue((FakeWork){stamp, {event}});
  return MOECHECK_OK;
}

static moecheck_status elapsed_us(void* instance, void* start, void* stop, double* microseconds) {
  *microseconds = *(double*)stop - *(double*)start;
  return MOECHECK_OK;
}

static moecheck_status begin_capture(void* instance, void* stream) {
  return create_object(instance, (void**)&capturing);
}

static moecheck_status end_capture(void* instance, void* stream, void** graph) {
  *graph = capturing;
  capturing = NULL;
  return error ? MOECHECK_ERROR : MOECHECK_OK;
}

static moecheck_status launch_graph(void* instance, void* graph, void* stream) {
  const Queue* recorded = graph;
  for (size_t i = 0; i < recorded->count; ++i) fake_enqueue(recorded->items[i]);
  return MOECHECK_OK;
}

static void idle(const FakeWork* work) {}

static moecheck_status flush_cache(void* instance, void* stream) {
  fake_enqueue((FakeWork){idle});
  return MOECHECK_OK;
}

/* Throttles at its second reading only. */
static moecheck_status read_state(void* instance, const moecheck_reply* reply) {
  static int readings;
  const int throttled = ++readings == 2;
  moecheck_put_int(reply, "clock_mhz", throttled ? 900 : 1500);
  moecheck_put_bool(reply, "throttled", throttled);
  return MOECHECK_OK;
}

static moecheck_status measure_ceilings(void* instance, const moecheck_reply* reply) {
  moecheck_put_real(reply, "bandwidth", 1e9);
  return MOECHECK_OK;
}

/* It has no fill(), so that the worker's substitute is used. */
const moecheck_device fake_device = {
    .size = sizeof(moecheck_device),
    .device_type = kDLExtDev,
    .allocate = allocate,
    .deallocate = deallocate,
    .copy = copy,
    .synchronize = synchronize,
    .last_error = last_error,
    .create_stream = create_object,
    .destroy_stream = destroy_object,
    .create_event = create_object,
    .destroy_event = destroy_object,
    .record_event = record_event,
    .elapsed_us = elapsed_us,
    .begin_capture = begin_capture,
    .end_capture = end_capture,
    .launch_graph = launch_graph,
    .destroy_graph = destroy_object,
    .flush_cache = flush_cache,
    .read_state = read_state,
    .measure_ceilings = measure_ceilings,
};
