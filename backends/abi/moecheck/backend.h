/* The moecheck backend ABI, version 1. Plain C; needs only DLPack's header.
 *
 * A backend is a shared library that exports moecheck_get_backend(). moecheck loads it in a worker process
 * and calls it from one thread. The worker owns every buffer, poisons and guards them, and does the timing.
 *
 * A struct that starts with `size` holds its own sizeof there. Later versions add members only at the end,
 * and add keys; ignore keys that you do not know. docs/backends.md lists the keys, and docs/ops.md the
 * tensors and parameters of each op. */
#ifndef MOECHECK_BACKEND_H
#define MOECHECK_BACKEND_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOECHECK_ABI_VERSION 1

/* A function that returns anything but MOECHECK_OK should give its reason under the reply key "message". */
typedef int32_t moecheck_status;
enum { MOECHECK_OK = 0, MOECHECK_UNSUPPORTED = 1, MOECHECK_ERROR = 2 };

enum { MOECHECK_BOOL = 0, MOECHECK_INT = 1, MOECHECK_REAL = 2, MOECHECK_TEXT = 3 };

/* One entry of a flat key-value list. Nested keys are dotted ("routing.score"); lists are text, with commas.
 */
typedef struct moecheck_param {
  const char* key;
  int32_t type;
  int64_t integer;  /* MOECHECK_BOOL and MOECHECK_INT */
  double real;      /* MOECHECK_REAL */
  const char* text; /* MOECHECK_TEXT, in UTF-8 */
} moecheck_param;

/* FP8, FP4 and e8m0 codes are uint8. `strides` is never null, and `byte_offset` is 0. Weights and outputs
 * are contiguous; the rows of an input may be padded, but its last stride is 1. */
typedef struct moecheck_tensor {
  const char* name;
  DLTensor tensor;
} moecheck_tensor;

/* One call of one op. It is valid until the function that received it returns. */
typedef struct moecheck_call {
  size_t size;
  const moecheck_param* params; /* "op" names the op */
  size_t param_count;
  const moecheck_tensor* inputs; /* weights included */
  size_t input_count;
  const moecheck_tensor* outputs; /* the op's results, and the stages wanted this time: write all of them */
  size_t output_count;
  const char* tactic;
  void* workspace; /* set only for run(); it is aligned to 256 bytes, and holds garbage */
  size_t workspace_size;
  void* stream; /* set only for prepare() and run(); it comes from create_stream(), or is null */
  /* This is set only in a run() whose stages are being timed. Call it through moecheck_mark(). */
  void (*mark)(void* context, const char* stage);
  void* mark_context;
} moecheck_call;

/* Where a backend writes its answers. put() copies the key and the value. */
typedef struct moecheck_reply {
  size_t size;
  void* context;
  void (*put)(void* context, const moecheck_param* param);
} moecheck_reply;

/* copy() gets the first two, and transfer() all four. */
enum { MOECHECK_TO_DEVICE = 0, MOECHECK_TO_HOST = 1, MOECHECK_FILL = 2, MOECHECK_EXPECT = 3 };

/* Some bytes on the device, with any alignment, and what transfer() is to do with them. */
typedef struct moecheck_span {
  int32_t action;
  uint8_t value; /* what MOECHECK_FILL writes, and MOECHECK_EXPECT looks for in every byte */
  void* device;
  void* host; /* of a copy: pinned memory, at the same address as `device` modulo 16 */
  size_t bytes;
} moecheck_span;

/* What the worker needs to drive a device. Calls that take a stream are queued on it. The first five
 * functions are required; each later group may be null as a whole. */
typedef struct moecheck_device {
  size_t size;
  int32_t device_type; /* a DLDeviceType */

  moecheck_status (*allocate)(void* instance, size_t bytes, void** memory); /* aligned to 256 bytes */
  void (*deallocate)(void* instance, void* memory);
  /* Waits for the stream, and returns when the copy is complete. */
  moecheck_status (*copy)(void* instance, void* to, const void* from, size_t bytes, int32_t direction,
                          void* stream);
  moecheck_status (*synchronize)(void* instance, void* stream);
  const char* (*last_error)(void* instance); /* why the last of these services failed */

  moecheck_status (*fill)(void* instance, void* memory, uint8_t value, size_t bytes, void* stream);

  moecheck_status (*create_stream)(void* instance, void** stream);
  void (*destroy_stream)(void* instance, void* stream);

  moecheck_status (*create_event)(void* instance, void** event);
  void (*destroy_event)(void* instance, void* event);
  moecheck_status (*record_event)(void* instance, void* event, void* stream);
  moecheck_status (*elapsed_us)(void* instance, void* start, void* stop, double* microseconds);

  moecheck_status (*begin_capture)(void* instance, void* stream);
  moecheck_status (*end_capture)(void* instance, void* stream, void** graph);
  moecheck_status (*launch_graph)(void* instance, void* graph, void* stream);
  void (*destroy_graph)(void* instance, void* graph);

  /* Evicts the caches, and keeps the stream busy long enough for the timed work to queue up behind it. */
  moecheck_status (*flush_cache)(void* instance, void* stream);

  /* Replies with the device's present state: "clock_mhz", "memory_clock_mhz", "throttled". */
  moecheck_status (*read_state)(void* instance, const moecheck_reply* reply);

  /* Measures and replies with "bandwidth" in bytes/s and "peak.TYPE" in operations/s, for each TYPE that
   * the device multiplies in (bf16, fp16, fp8, int8, fp4), each with a "KEY.source" that says how.
   * "KEY.lower_bound" is true for a rate from an instruction that is slower than the device's best. */
  moecheck_status (*measure_ceilings)(void* instance, const moecheck_reply* reply);

  /* Waits for the stream, and says whether two buffers on the device hold the same bytes. Both are aligned to
   * 2 bytes, and `bytes` is even. Without it, the worker copies the result of each call that it compares. */
  moecheck_status (*equal)(void* instance, const void* first, const void* second, size_t bytes,
                           int32_t* equal, void* stream);

  /* Host memory that the device can read and write, aligned to 256 bytes. */
  moecheck_status (*allocate_pinned)(void* instance, size_t bytes, void** memory);
  void (*deallocate_pinned)(void* instance, void* memory);
  /* Waits for the stream, does what each span says in any order, and returns when all are complete. Sets
   * `as_expected` to 0 if a MOECHECK_EXPECT span holds another byte, and else to 1. Without this group, each
   * span costs a copy() or a fill(), and a call has about twenty. */
  moecheck_status (*transfer)(void* instance, const moecheck_span* spans, size_t count, int32_t* as_expected,
                              void* stream);
} moecheck_device;

/* describe, open, close, accept and run are required; the rest may be null. */
typedef struct moecheck_backend {
  size_t size;
  uint32_t abi_version; /* MOECHECK_ABI_VERSION */

  /* Needs no device. Replies with "name", and any of "version", "tactics" (the default first),
   * "deterministic", "batch_invariant", "in_place", "layout", "multiple.hidden", "multiple.intermediate",
   * "features" (the opt-in options that it takes; a case that needs another is never sent), "max.tokens",
   * "max.experts", "max.top_k", "max.hidden", "max.intermediate", "repeated_slots", "empty_slots". */
  void (*describe)(const moecheck_reply* reply);

  /* Replies with "device" (its name), and any of "arch", "driver", "compute_units", "memory_bytes", "pci_id".
   * Returns MOECHECK_UNSUPPORTED when this machine has no such device. */
  moecheck_status (*open)(int32_t device_index, void** instance, const moecheck_reply* reply);
  void (*close)(void* instance);

  /* Says whether the backend takes this case with this tactic; tensors have shapes but no data. May reply
   * with "stages", the intermediates that run() can write on request, and with "deterministic" or
   * "batch_invariant" where this case or tactic differs from the description. */
  moecheck_status (*accept)(void* instance, const moecheck_call* call, const moecheck_reply* reply);

  /* Replies with the fields of the profile that the backend vouches for (docs/profiles.md). */
  moecheck_status (*profile)(void* instance, const moecheck_call* call, const moecheck_reply* reply);

  /* Repacks the weights into memory of the backend's own, and returns a handle to that in `prepared`. It runs
   * once for all the calls and tactics that use these weights, gets no other input, and is never timed. The
   * weights stay where they are until release(), and every run() gets them again. */
  moecheck_status (*prepare)(void* instance, const moecheck_call* call, void** prepared,
                             const moecheck_reply* reply);
  void (*release)(void* instance, void* prepared);

  /* Says how many bytes of scratch memory run() needs in call->workspace. */
  moecheck_status (*workspace_size)(void* instance, void* prepared, const moecheck_call* call, size_t* bytes,
                                    const moecheck_reply* reply);

  /* Queues the op on call->stream. If the device has graphs, this call may be captured in one. */
  moecheck_status (*run)(void* instance, void* prepared, const moecheck_call* call,
                         const moecheck_reply* reply);

  const moecheck_device* device; /* null for a backend that computes in host memory */

  /* The weights that prepare() got now hold other values. Brings `prepared` up to date without moving
   * anything, so that a captured graph stays valid. A backend without prepare() does not need it. */
  moecheck_status (*reload)(void* instance, void* prepared, const moecheck_call* call,
                            const moecheck_reply* reply);
} moecheck_backend;

__attribute__((visibility("default"))) const moecheck_backend* moecheck_get_backend(void);

/* The rest are helpers that read a call and write a reply. A lookup that finds nothing returns null, or
 * `fallback`. */

static inline const DLTensor* moecheck_find_tensor(const moecheck_tensor* list, size_t count,
                                                   const char* name) {
  for (size_t i = 0; i < count; ++i) {
    if (strcmp(list[i].name, name) == 0) return &list[i].tensor;
  }
  return NULL;
}

static inline const DLTensor* moecheck_input(const moecheck_call* call, const char* name) {
  return moecheck_find_tensor(call->inputs, call->input_count, name);
}

static inline const DLTensor* moecheck_output(const moecheck_call* call, const char* name) {
  return moecheck_find_tensor(call->outputs, call->output_count, name);
}

static inline const moecheck_param* moecheck_find_param(const moecheck_call* call, const char* key) {
  for (size_t i = 0; i < call->param_count; ++i) {
    if (strcmp(call->params[i].key, key) == 0) return &call->params[i];
  }
  return NULL;
}

/* Reads an integer parameter, or a boolean as 0 or 1. */
static inline int64_t moecheck_int(const moecheck_call* call, const char* key, int64_t fallback) {
  const moecheck_param* param = moecheck_find_param(call, key);
  return param && (param->type == MOECHECK_INT || param->type == MOECHECK_BOOL) ? param->integer : fallback;
}

static inline double moecheck_real(const moecheck_call* call, const char* key, double fallback) {
  const moecheck_param* param = moecheck_find_param(call, key);
  if (param && param->type == MOECHECK_INT) return (double)param->integer;
  return param && param->type == MOECHECK_REAL ? param->real : fallback;
}

static inline const char* moecheck_text(const moecheck_call* call, const char* key, const char* fallback) {
  const moecheck_param* param = moecheck_find_param(call, key);
  return param && param->type == MOECHECK_TEXT ? param->text : fallback;
}

/* Says that all the work of `stage` is now queued on call->stream, so that `bench` can time the stages. */
static inline void moecheck_mark(const moecheck_call* call, const char* stage) {
  if (call->mark) call->mark(call->mark_context, stage);
}

static inline void moecheck_put_bool(const moecheck_reply* reply, const char* key, int value) {
  const moecheck_param param = {key, MOECHECK_BOOL, value != 0, 0.0, NULL};
  reply->put(reply->context, &param);
}

static inline void moecheck_put_int(const moecheck_reply* reply, const char* key, int64_t value) {
  const moecheck_param param = {key, MOECHECK_INT, value, 0.0, NULL};
  reply->put(reply->context, &param);
}

static inline void moecheck_put_real(const moecheck_reply* reply, const char* key, double value) {
  const moecheck_param param = {key, MOECHECK_REAL, 0, value, NULL};
  reply->put(reply->context, &param);
}

static inline void moecheck_put_text(const moecheck_reply* reply, const char* key, const char* value) {
  const moecheck_param param = {key, MOECHECK_TEXT, 0, 0.0, value};
  reply->put(reply->context, &param);
}

/* Replies with the reason, as in `return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "only bf16");`. */
static inline moecheck_status moecheck_refuse(const moecheck_reply* reply, moecheck_status status,
                                              const char* message) {
  moecheck_put_text(reply, "message", message);
  return status;
}

#ifdef __cplusplus
}
#endif

#endif
