/* A vendor's plug-in, written for ABI 1 and never touched again. Edit neither it nor the header beside it:
 * if they stop working, moecheck has broken its promise. It computes a bf16 layer with ungated relu2. */
#include <math.h>
#include <stdlib.h>

#include "backend.h"

typedef union {
  float value;
  uint32_t bits;
} Float;

static float load(const void* codes, int64_t index) {
  return (Float){.bits = (uint32_t)((const uint16_t*)codes)[index] << 16}.value;
}

static uint16_t to_bf16(float value) {
  const uint32_t bits = (Float){value}.bits;
  return isnan(value) ? 0x7FC0 : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static moecheck_status allocate(void* instance, size_t bytes, void** memory) {
  *memory = aligned_alloc(256, (bytes / 256 + 1) * 256);
  return *memory ? MOECHECK_OK : MOECHECK_ERROR;
}

static void deallocate(void* instance, void* memory) { free(memory); }

static moecheck_status copy(void* instance, void* to, const void* from, size_t bytes, int32_t direction,
                            void* stream) {
  if (bytes > 0) memcpy(to, from, bytes);
  return MOECHECK_OK;
}

static moecheck_status synchronize(void* instance, void* stream) { return MOECHECK_OK; }

static const char* last_error(void* instance) { return "out of memory"; }

static void describe(const moecheck_reply* reply) {
  moecheck_put_text(reply, "name", "frozen");
  moecheck_put_text(reply, "tactics", "first,second");
  moecheck_put_bool(reply, "deterministic", 1);
  moecheck_put_int(reply, "multiple.hidden", 16);
}

static moecheck_status open_device(int32_t device_index, void** instance, const moecheck_reply* reply) {
  moecheck_put_text(reply, "device", "old chip");
  return MOECHECK_OK;
}

static void close_device(void* instance) {}

static moecheck_status accept_case(void* instance, const moecheck_call* call, const moecheck_reply* reply) {
  const DLTensor* ids = moecheck_input(call, "topk_ids");
  const int takes = strcmp(moecheck_text(call, "scheme", ""), "bf16") == 0 &&
                    strcmp(moecheck_text(call, "activation", ""), "relu2") == 0 &&
                    !moecheck_int(call, "gated", 1) && call->input_count == 5 && ids && ids->dtype.bits == 32;
  return takes ? MOECHECK_OK : moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "only bf16 with relu2");
}

static moecheck_status profile(void* instance, const moecheck_call* call, const moecheck_reply* reply) {
  static const char* const fields[][2] = {{"unit", "f32_fma"},
                                          {"act_math", "correct"},
                                          {"round", "act,out"},
                                          {"epilogue", "w"},
                                          {"combine", "f32"}};
  for (size_t i = 0; i < 5; ++i) moecheck_put_text(reply, fields[i][0], fields[i][1]);
  return MOECHECK_OK;
}

/* The weights stay where they are, so their address is all that is kept. */
static moecheck_status prepare(void* instance, const moecheck_call* call, void** prepared,
                               const moecheck_reply* reply) {
  *prepared = moecheck_input(call, "w2")->data;
  return MOECHECK_OK;
}

static moecheck_status workspace_size(void* instance, void* prepared, const moecheck_call* call,
                                      size_t* bytes, const moecheck_reply* reply) {
  *bytes = (size_t)(moecheck_int(call, "top_k", 0) * moecheck_int(call, "intermediate", 0) * 2);
  return MOECHECK_OK;
}

static float product(const void* a, int64_t a_start, const void* b, int64_t b_row, int64_t length) {
  float sum = 0;
  for (int64_t i = 0; i < length; ++i) sum = fmaf(load(a, a_start + i), load(b, b_row * length + i), sum);
  return sum;
}

static moecheck_status run(void* instance, void* prepared, const moecheck_call* call,
                           const moecheck_reply* reply) {
  const DLTensor* x = moecheck_input(call, "x");
  const DLTensor* w13 = moecheck_input(call, "w13");
  const int64_t experts = w13->shape[0], width = w13->shape[1], hidden = w13->shape[2];
  const int64_t top_k = moecheck_int(call, "top_k", 0);
  uint16_t* act = call->workspace;
  uint16_t* out = moecheck_output(call, "out")->data;
  for (int64_t t = 0; t < x->shape[0]; ++t) {
    const int32_t* ids = (const int32_t*)moecheck_input(call, "topk_ids")->data + t * top_k;
    const float* weights = (const float*)moecheck_input(call, "topk_weights")->data + t * top_k;
    for (int64_t i = 0; i < top_k * width; ++i) {
      const int64_t expert = ids[i / width];
      if (expert < 0 || expert >= experts) continue;
      const float z = product(x->data, t * x->strides[0], w13->data, expert * width + i % width, hidden);
      act[i] = to_bf16(z < 0 ? 0 : z * z);
    }
    for (int64_t j = 0; j < hidden; ++j) {
      float sum = 0;
      for (int64_t k = 0; k < top_k; ++k) {
        if (ids[k] < 0 || ids[k] >= experts) continue;
        sum += weights[k] * product(act, k * width, prepared, ids[k] * hidden + j, width);
      }
      out[t * hidden + j] = to_bf16(sum);
    }
  }
  moecheck_mark(call, "layer");
  return MOECHECK_OK;
}

const moecheck_backend* moecheck_get_backend(void) {
  static const moecheck_device device = {sizeof(device), kDLExtDev,   allocate,  deallocate,
                                         copy,           synchronize, last_error};
  static const moecheck_backend backend = {sizeof(backend),
                                           MOECHECK_ABI_VERSION,
                                           describe,
                                           open_device,
                                           close_device,
                                           accept_case,
                                           profile,
                                           prepare,
                                           NULL,
                                           workspace_size,
                                           run,
                                           &device};
  return &backend;
}
