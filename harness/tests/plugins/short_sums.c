/* The example's layer on a made-up chip, which declares nothing. Its matrix unit takes 8 products at a time,
 * and keeps 16 fraction bits of each term below the largest exponent, and of the result. */
#define moecheck_get_backend example_backend
#include "../../../backends/example/example.c" /* NOLINT(bugprone-suspicious-include) */
#undef moecheck_get_backend

enum { kStep = 8, kFractionBits = 16, kLeastExponent = -126 };

static int exponent_of(double value) { return ilogb(value) < kLeastExponent ? kLeastExponent : ilogb(value); }
static double cut(double value, int exponent) {
  return ldexp(trunc(ldexp(value, kFractionBits - exponent)), exponent - kFractionBits);
}

static float short_dot(const bf16* a, const bf16* b, int64_t count) {
  double sum = 0;
  for (int64_t first = 0; first < count; first += kStep) {
    const int64_t end = first + kStep < count ? first + kStep : count;
    int top = sum != 0 ? exponent_of(sum) : 2 * kLeastExponent;
    for (int64_t i = first; i < end; ++i) {
      if (widen(a[i]) == 0 || widen(b[i]) == 0) continue;
      const int exponent = exponent_of(widen(a[i])) + exponent_of(widen(b[i]));
      top = exponent > top ? exponent : top;
    }
    const double scale = ldexp(1, kFractionBits - top);
    double terms = trunc(sum * scale);
    for (int64_t i = first; i < end; ++i) terms += trunc((double)widen(a[i]) * widen(b[i]) * scale);
    sum = terms != 0 ? cut(terms / scale, exponent_of(terms / scale)) : 0;
  }
  return (float)sum;
}

static moecheck_status run_on_chip(void* instance, void* prepared, const moecheck_call* call,
                                   const moecheck_reply* reply) {
  (void)instance, (void)prepared, (void)reply;
  (is_gemm(call) ? run_gemm : run_layer)(call, short_dot);
  return MOECHECK_OK;
}

static moecheck_status open_chip(int32_t device_index, void** instance, const moecheck_reply* reply) {
  moecheck_put_text(reply, "arch", "made_up");
  return open_device(device_index, instance, reply);
}

__attribute__((visibility("default"))) const moecheck_backend* moecheck_get_backend(void) {
  static moecheck_backend backend;
  backend = *example_backend();
  backend.open = open_chip;
  backend.profile = NULL;
  backend.run = run_on_chip;
  return &backend;
}
