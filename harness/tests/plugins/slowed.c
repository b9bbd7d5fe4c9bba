/* Another plug-in, made really slower: harness/benchmarks/gate_rates.py measures the gate with it.
 *
 *   SLOWED_PLUGIN  the path of the other
 *   SLOWED_SHARE   for one in host memory: after each call, spins for this share of the time that it took
 *   SLOWED_BYTES   for one on a device: "SCHEME/TOKENS=BYTES ...". After each such call, fills so many bytes
 * on its stream, and so inside its graph
 *
 * It measures no ceilings, which take most of a short run. */
#include <dlfcn.h>
#include <moecheck/backend.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const size_t kScratchBytes = (size_t)256 << 20;

static moecheck_backend inner;
static moecheck_backend wrapper;
static moecheck_device services;
static void* scratch;

static const char* setting(const char* name) {
  const char* value = getenv(name);
  return value ? value : "";
}

static double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int is_on_device(void) { return services.allocate && services.fill; }

static size_t bytes_to_fill(const moecheck_call* call) {
  const DLTensor* x = moecheck_input(call, "x");
  if (!x) return 0;
  char key[64];
  snprintf(key, sizeof key, "%s/%lld=", moecheck_text(call, "scheme", ""), (long long)x->shape[0]);
  const char* entry = strstr(setting("SLOWED_BYTES"), key);
  return entry ? strtoull(entry + strlen(key), NULL, 10) : 0;
}

/* Nothing may be allocated while a graph is captured. */
static moecheck_status open_slowed(int32_t device_index, void** instance, const moecheck_reply* reply) {
  const moecheck_status status = inner.open(device_index, instance, reply);
  if (status != MOECHECK_OK || !is_on_device() ||
      services.allocate(*instance, kScratchBytes, &scratch) == MOECHECK_OK)
    return status;
  inner.close(*instance);
  return moecheck_refuse(reply, MOECHECK_ERROR, "there is no memory to fill");
}

static void close_slowed(void* instance) {
  if (scratch) services.deallocate(instance, scratch);
  scratch = NULL;
  inner.close(instance);
}

static moecheck_status run_slowed(void* instance, void* prepared, const moecheck_call* call,
                                  const moecheck_reply* reply) {
  const double start = seconds_now();
  const moecheck_status status = inner.run(instance, prepared, call, reply);
  if (status != MOECHECK_OK) return status;
  if (!is_on_device()) {
    const double end = start + (seconds_now() - start) * (1 + strtod(setting("SLOWED_SHARE"), NULL));
    while (seconds_now() < end) continue;
    return MOECHECK_OK;
  }
  const size_t bytes = bytes_to_fill(call);
  if (bytes > kScratchBytes)
    return moecheck_refuse(reply, MOECHECK_ERROR, "SLOWED_BYTES asks for over 256 MiB");
  if (bytes > 0 && services.fill(instance, scratch, 0x5A, bytes, call->stream) != MOECHECK_OK)
    return moecheck_refuse(reply, MOECHECK_ERROR, services.last_error(instance));
  return MOECHECK_OK;
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

const moecheck_backend* moecheck_get_backend(void) {
  const char* path = setting("SLOWED_PLUGIN");
  void* library = *path ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
  void* symbol = library ? dlsym(library, "moecheck_get_backend") : NULL;
  if (!symbol) {
    fprintf(stderr, "SLOWED_PLUGIN must name a plug-in: %s\n", *path ? dlerror() : "it is not set");
    return NULL;
  }
  const moecheck_backend* table = ((const moecheck_backend* (*)(void))symbol)();
  memcpy(&inner, table, smaller(table->size, sizeof inner));
  if (inner.device) memcpy(&services, inner.device, smaller(inner.device->size, sizeof services));
  services.size = sizeof services;
  services.measure_ceilings = NULL;

  wrapper = inner;
  wrapper.size = sizeof wrapper;
  wrapper.open = open_slowed;
  wrapper.close = close_slowed;
  wrapper.run = run_slowed;
  if (inner.device) wrapper.device = &services;
  return &wrapper;
}
