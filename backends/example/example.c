/* A backend to start from: a bf16 GEMM and a SwiGLU layer, on a device that is the host itself.
 * docs/bring-up.md walks through it.
 *
 *   cc -O2 -ffp-contract=off -shared -fPIC -I PREFIX/include example.c -o example.so -lm
 *   moecheck check --backend ./example.so */
#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200112L /* NOLINT(bugprone-reserved-identifier): for posix_memalign */
#endif
#include <math.h>
#include <moecheck/backend.h>
#include <stdlib.h>

typedef uint16_t bf16;

static float widen(bf16 value) {
  const uint32_t bits = (uint32_t)value << 16;
  float result;
  memcpy(&result, &bits, sizeof result);
  return result;
}

static bf16 narrow(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  if (isnan(value)) return 0x7FC0;
  return (bf16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16); /* to nearest even */
}

/* Both GEMMs, and the op of that name, come down to this. */
typedef float (*dot_product)(const bf16* a, const bf16* b, int64_t count);

static float fused_dot(const bf16* a, const bf16* b, int64_t count) {
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum = fmaf(widen(a[i]), widen(b[i]), sum);
  return sum;
}

static float silu(float gate) { return (float)(gate / (1 + exp(-(double)gate))); }

static int text_is(const moecheck_call* call, const char* key, const char* value) {
  return strcmp(moecheck_text(call, key, ""), value) == 0;
}

static int is_gemm(const moecheck_call* call) { return text_is(call, "op", "gemm"); }

/* The device. Put your runtime's calls in these five, and its type in the table. */
static moecheck_status device_allocate(void* instance, size_t bytes, void** memory) {
  (void)instance;
  return posix_memalign(memory, 256, bytes) == 0 ? MOECHECK_OK : MOECHECK_ERROR;
}

static void device_deallocate(void* instance, void* memory) {
  (void)instance;
  free(memory);
}

static moecheck_status device_copy(void* instance, void* to, const void* from, size_t bytes,
                                   int32_t direction, void* stream) {
  (void)instance, (void)direction, (void)stream;
  memcpy(to, from, bytes);
  return MOECHECK_OK;
}

static moecheck_status device_synchronize(void* instance, void* stream) {
  (void)instance, (void)stream;
  return MOECHECK_OK;
}

static const char* device_last_error(void* instance) {
  (void)instance;
  return "out of memory";
}

static const moecheck_device example_device = {
    .size = sizeof(moecheck_device),
    .device_type = kDLCPU,
    .allocate = device_allocate,
    .deallocate = device_deallocate,
    .copy = device_copy,
    .synchronize = device_synchronize,
    .last_error = device_last_error,
};

static void describe(const moecheck_reply* reply) {
  moecheck_put_text(reply, "name", "example");
  moecheck_put_text(reply, "version", "1");
  moecheck_put_bool(reply, "deterministic", 1);
  moecheck_put_bool(reply, "batch_invariant", 1);
}

static moecheck_status open_device(int32_t device_index, void** instance, const moecheck_reply* reply) {
  (void)device_index;
  *instance = NULL;
  moecheck_put_text(reply, "device", "host");
  return MOECHECK_OK;
}

static void close_device(void* instance) { (void)instance; }

/* Name what is implemented and refuse the rest: an option that is silently ignored fails its case. */
static const char* objection(const moecheck_call* call) {
  if (!is_gemm(call) && !text_is(call, "op", "moe_layer")) return "it has only the ops gemm and moe_layer";
  if (!text_is(call, "scheme", "bf16")) return "only bf16";
  if (is_gemm(call)) return NULL;
  if (!text_is(call, "activation", "silu") || !moecheck_int(call, "gated", 0) ||
      moecheck_real(call, "alpha", 1) != 1 || moecheck_real(call, "beta", 0) != 0 ||
      moecheck_find_param(call, "limit")) {
    return "only plain SwiGLU";
  }
  if (!text_is(call, "weight_on", "output") || moecheck_int(call, "unsummed", 0))
    return "only a weighted sum";
  const DLTensor* ids = moecheck_input(call, "topk_ids");
  if (!ids || ids->dtype.bits != 32) return "only given routing, with int32 ids";
  if (call->input_count != 5) return "no biases, shared expert or expert map";
  return NULL;
}

static moecheck_status accept_case(void* instance, const moecheck_call* call, const moecheck_reply* reply) {
  (void)instance;
  const char* reason = objection(call);
  return reason ? moecheck_refuse(reply, MOECHECK_UNSUPPORTED, reason) : MOECHECK_OK;
}

/* Optional. With every field given, the result must match the reference bit for bit. */
static moecheck_status profile(void* instance, const moecheck_call* call, const moecheck_reply* reply) {
  (void)instance, (void)call;
  moecheck_put_text(reply, "name", "example");
  moecheck_put_text(reply, "unit", "f32_fma");
  moecheck_put_text(reply, "act_math", "correct");
  moecheck_put_text(reply, "round", "act,out");
  moecheck_put_text(reply, "epilogue", "w");
  moecheck_put_text(reply, "combine", "f32");
  return MOECHECK_OK;
}

/* One token's sums, then one route's activations. */
static moecheck_status workspace_size(void* instance, void* prepared, const moecheck_call* call,
                                      size_t* bytes, const moecheck_reply* reply) {
  (void)instance, (void)prepared, (void)reply;
  *bytes = (size_t)moecheck_int(call, "hidden", 0) * sizeof(float) +
           (size_t)moecheck_int(call, "intermediate", 0) * sizeof(bf16);
  return MOECHECK_OK;
}

static void add_route(const moecheck_call* call, dot_product dot, const bf16* token, int64_t expert,
                      float weight, float* sums) {
  const int64_t hidden = moecheck_int(call, "hidden", 0);
  const int64_t intermediate = moecheck_int(call, "intermediate", 0);
  const bf16* gate = (const bf16*)moecheck_input(call, "w13")->data + expert * 2 * intermediate * hidden;
  const bf16* up = gate + intermediate * hidden;
  const bf16* down = (const bf16*)moecheck_input(call, "w2")->data + expert * hidden * intermediate;
  bf16* h = (bf16*)(sums + hidden);
  for (int64_t i = 0; i < intermediate; ++i) {
    h[i] = narrow(silu(dot(token, gate + i * hidden, hidden)) * dot(token, up + i * hidden, hidden));
  }
  for (int64_t j = 0; j < hidden; ++j) sums[j] += weight * dot(h, down + j * intermediate, intermediate);
}

static void run_gemm(const moecheck_call* call, dot_product dot) {
  const DLTensor* a = moecheck_input(call, "a");
  const DLTensor* b = moecheck_input(call, "b");
  float* out = moecheck_output(call, "out")->data;
  for (int64_t m = 0; m < a->shape[0]; ++m) {
    for (int64_t n = 0; n < b->shape[0]; ++n) {
      out[m * b->shape[0] + n] = dot((const bf16*)a->data + m * a->strides[0],
                                     (const bf16*)b->data + n * b->strides[0], a->shape[1]);
    }
  }
}

static void run_layer(const moecheck_call* call, dot_product dot) {
  const DLTensor* x = moecheck_input(call, "x");
  const int32_t* ids = moecheck_input(call, "topk_ids")->data;
  const float* weights = moecheck_input(call, "topk_weights")->data;
  bf16* out = moecheck_output(call, "out")->data;
  const int64_t experts = moecheck_int(call, "experts", 0);
  const int64_t top_k = moecheck_int(call, "top_k", 0);
  const int64_t hidden = x->shape[1];
  float* sums = call->workspace;

  for (int64_t t = 0; t < x->shape[0]; ++t) {
    const bf16* token = (const bf16*)x->data + t * x->strides[0]; /* rows may be padded */
    memset(sums, 0, (size_t)hidden * sizeof(float));
    for (int64_t route = t * top_k; route < (t + 1) * top_k; ++route) {
      if (ids[route] >= 0 && ids[route] < experts)
        add_route(call, dot, token, ids[route], weights[route], sums);
    }
    for (int64_t j = 0; j < hidden; ++j) out[t * hidden + j] = narrow(sums[j]);
  }
}

static moecheck_status run(void* instance, void* prepared, const moecheck_call* call,
                           const moecheck_reply* reply) {
  (void)instance, (void)prepared, (void)reply;
  (is_gemm(call) ? run_gemm : run_layer)(call, fused_dot);
  return MOECHECK_OK;
}

const moecheck_backend* moecheck_get_backend(void) {
  static const moecheck_backend backend = {
      .size = sizeof(moecheck_backend),
      .abi_version = MOECHECK_ABI_VERSION,
      .describe = describe,
      .open = open_device,
      .close = close_device,
      .accept = accept_case,
      .profile = profile,
      .workspace_size = workspace_size,
      .run = run,
      .device = &example_device,
  };
  return &backend;
}
