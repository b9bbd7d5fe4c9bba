/* A plain bf16 SwiGLU layer whose tactics each add one flaw, to test the properties and the diagnosis.
 * With $FLAWED_DEVICE set it runs on the fake device, which has graphs. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "fake_device.h"

// clang-format off
#define FLAWS(X) \
  X(none) X(tile) X(gain) X(one_expert) X(every_fourth_column) X(unwritten_row) X(wrong_profile) \
  X(hides_poison) X(drifts) X(batch_bits) X(row_101) X(few_rows) X(keeps_largest_batch) X(caches_weights) \
  X(follows_last_weights) X(touches_next_row) X(touches_every_expert) X(second_tp_rank) X(first_ep_rank) \
  X(graph_keeps_ids) X(graph_keeps_weights) X(truncates_at_capacity) X(always_errs) X(stalls) \
  X(graph_teardown) X(graph_keeps_freed_memory) X(tires) X(only_empty_calls) X(one_batch) \
  X(two_errors) X(keeps_its_result) X(rare_rows) X(hangs) X(first_route_only)
// clang-format on
#define AS_ENUMERATOR(name) FLAW_##name,
#define AS_NAME(name) #name,
#define AS_LIST(name) "," #name

enum { FLAWS(AS_ENUMERATOR) FLAW_COUNT };
enum { LANES = 16, TILE_ROWS = 8, TILE_COLUMNS = 16, MOST_JOBS = 16 };

typedef struct Job {
  int flaw;
  int64_t tokens, experts, top_k, hidden, width, capacity, tp_rank, ep_size, ep_rank;
  const uint16_t *x, *w13, *w2;
  const int32_t *ids, *expert_map;
  const float *weights, *workspace;
  uint16_t* out;
  int runs;   /* more than one only in a graph */
  void* copy; /* of something that a flaw keeps */
} Job;

static int on_device(void) { return getenv("FLAWED_DEVICE") != NULL; }

static float wrong_gain(void) {
  const char* gain = getenv("FLAWED_GAIN");
  return gain ? strtof(gain, NULL) : 1.5F;
}

static int flaw_of(const moecheck_call* call) {
  static const char* const names[] = {FLAWS(AS_NAME)};
  int flaw = 0;
  while (flaw < FLAW_COUNT && strcmp(names[flaw], call->tactic) != 0) ++flaw;
  return flaw;
}

typedef union Bits {
  uint32_t code;
  float value;
} Bits;

static float widen(uint16_t code) { return (Bits){.code = (uint32_t)code << 16}.value; }

static uint16_t narrow(float value) {
  const uint32_t code = (Bits){.value = value}.code;
  return isnan(value) ? 0x7FC0 : (uint16_t)((code + 0x7FFF + (code >> 16 & 1)) >> 16);
}

static float dot(const uint16_t* a, const uint16_t* b, int64_t count) {
  float lanes[LANES] = {0};
  for (int64_t i = 0; i < count; i += LANES) {
    for (int lane = 0; lane < LANES; ++lane) lanes[lane] += widen(a[i + lane]) * widen(b[i + lane]);
  }
  for (int lane = 1; lane < LANES; ++lane) lanes[0] += lanes[lane];
  return lanes[0];
}

static void add_expert(const Job* job, int64_t expert, float* sums, uint16_t* h) {
  const int64_t local = job->expert_map ? job->expert_map[expert] : expert;
  if (local < 0) return;
  const uint16_t* w13 = job->w13 + local * 2 * job->width * job->hidden;
  const uint16_t* w2 = job->w2 + local * job->hidden * job->width;
  if (job->flaw == FLAW_touches_every_expert) sums[0] += 0 * widen(*w2);
  int64_t rows = 0;
  for (int64_t route = 0; route < job->tokens * job->top_k; ++route) rows += job->ids[route] == expert;
  for (int64_t route = 0, row = 0; route < job->tokens * job->top_k; ++route) {
    if (job->ids[route] != expert || (job->flaw == FLAW_first_route_only && route % job->top_k > 0)) continue;
    const uint16_t* x = job->x + route / job->top_k * job->hidden;
    for (int64_t i = 0; i < job->width; ++i) {
      const float gate = dot(x, w13 + i * job->hidden, job->hidden);
      h[i] = narrow(gate / (1 + expf(-gate)) * dot(x, w13 + (job->width + i) * job->hidden, job->hidden));
    }
    const int alone_in_tile = ++row == rows && rows > TILE_ROWS && rows % TILE_ROWS == 1;
    const int64_t columns = job->hidden - (job->flaw == FLAW_tile && alone_in_tile ? TILE_COLUMNS : 0);
    const float weight = job->flaw == FLAW_one_expert && expert == 3 ? 0 : job->weights[route];
    for (int64_t column = 0; column < columns; ++column)
      sums[route / job->top_k * job->hidden + column] +=
          weight * dot(h, w2 + column * job->width, job->width);
  }
}

static int loses(const Job* job, int64_t token, int64_t column, int64_t most_tokens) {
  switch (job->flaw) {
    case FLAW_every_fourth_column:
      return column % 4 == 3;
    case FLAW_hides_poison:
      return !isnan(*job->workspace);
    case FLAW_row_101:
      return token == 101;
    case FLAW_rare_rows: /* chosen by their data, so they are the same wherever they stand */
      return (job->x[token * job->hidden] * 31 + job->x[token * job->hidden + 1]) % 2000 == 7;
    case FLAW_few_rows:
      return token >= 20;
    case FLAW_keeps_largest_batch:
      return job->tokens < most_tokens;
    case FLAW_second_tp_rank:
      return job->tp_rank == 1;
    case FLAW_first_ep_rank:
      return job->ep_size > 1 && job->ep_rank == 0;
    case FLAW_truncates_at_capacity:
      return token >= job->capacity;
    default:
      return 0;
  }
}

static void repeat_first_result(const Job* job) {
  static uint16_t first[4096];
  static int64_t kept;
  const int64_t count = job->tokens * job->hidden;
  for (; kept < count && kept < 4096; ++kept) first[kept] = job->out[kept];
  for (int64_t i = 0; i < count && i < kept; ++i) job->out[i] = first[i];
}

static void kernel(const FakeWork* work) {
  static int64_t calls;
  static int64_t most_tokens;
  Job* job = work->memory[0];
  if (job->tokens == 0) return;
  float* sums = calloc(job->tokens * job->hidden, sizeof(float));
  uint16_t* h = calloc(job->width, sizeof(uint16_t));
  for (int64_t expert = 0; expert < job->experts; ++expert) add_expert(job, expert, sums, h);
  if (job->flaw == FLAW_touches_next_row && job->tokens > 1) sums[0] += 0 * widen(job->x[job->hidden]);
  for (int64_t i = 0; i < (job->tokens - (job->flaw == FLAW_unwritten_row)) * job->hidden; ++i) {
    const float gain = job->flaw == FLAW_gain ? wrong_gain() : 1;
    job->out[i] = loses(job, i / job->hidden, i % job->hidden, most_tokens) ? 0 : narrow(gain * sums[i]);
  }
  if (job->flaw == FLAW_graph_keeps_freed_memory && job->runs++ > 0) ((char*)fake_newest_memory())[300] ^= 1;
  if (job->flaw == FLAW_drifts) job->out[0] ^= calls++ % 2;
  if (job->flaw == FLAW_tires && ++calls > 3) job->out[0] = narrow(1e9F);
  if (job->flaw == FLAW_batch_bits) job->out[0] ^= job->tokens == 64;
  if (job->flaw == FLAW_keeps_largest_batch && job->tokens > most_tokens) most_tokens = job->tokens;
  if (job->flaw == FLAW_keeps_its_result) repeat_first_result(job);
  free(h);
  free(sums);
}

static void* reach(void* address) { return on_device() ? fake_resolve(address) : address; }

static const void* input(const moecheck_call* call, const char* name) {
  const DLTensor* tensor = moecheck_input(call, name);
  return tensor ? reach(tensor->data) : NULL;
}

static void* copy_of(const void* source, size_t bytes) {
  char* copy = malloc(bytes + 1);
  for (size_t i = 0; i < bytes; ++i) copy[i] = ((const char*)source)[i];
  return copy;
}

static size_t w2_bytes(const moecheck_call* call) {
  const DLTensor* w2 = moecheck_input(call, "w2");
  return w2->shape[0] * w2->strides[0] * sizeof(uint16_t);
}

static void describe(const moecheck_reply* reply) {
  moecheck_put_text(reply, "name", "flawed");
  moecheck_put_text(reply, "tactics", FLAWS(AS_LIST));
  moecheck_put_int(reply, "multiple.hidden", LANES);
  moecheck_put_int(reply, "multiple.intermediate", LANES);
}

static moecheck_status open_device(int32_t device_index, void** instance, const moecheck_reply* reply) {
  moecheck_put_text(reply, "device", "test device");
  moecheck_put_text(reply, "arch", "cpu");
  return MOECHECK_OK;
}

static void close_device(void* instance) {}

static int has_text(const moecheck_call* call, const char* key, const char* text) {
  return strcmp(moecheck_text(call, key, ""), text) == 0;
}

static moecheck_status accept_case(void* instance, const moecheck_call* call, const moecheck_reply* reply) {
  const DLTensor* ids = moecheck_input(call, "topk_ids");
  const int plain = ids && ids->dtype.bits == 32 && has_text(call, "scheme", "bf16") &&
                    has_text(call, "activation", "silu") && has_text(call, "weight_on", "output") &&
                    moecheck_int(call, "gated", 1) && !moecheck_int(call, "unsummed", 0) &&
                    moecheck_real(call, "limit", 0) == 0 && moecheck_real(call, "beta", 0) == 0 &&
                    !moecheck_input(call, "b2") && !moecheck_input(call, "shared_w2") &&
                    moecheck_input(call, "x")->strides[0] == moecheck_int(call, "hidden", 0);
  if (!plain) return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "only plain bf16 layers");
  const int flaw = flaw_of(call);
  if (flaw == FLAW_only_empty_calls && ids->shape[0] > 0)
    return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "no tokens");
  if (flaw == FLAW_one_batch && ids->shape[0] != 9)
    return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "9 tokens");
  moecheck_put_bool(reply, "deterministic", flaw == FLAW_none || flaw == FLAW_drifts);
  moecheck_put_bool(reply, "batch_invariant", flaw == FLAW_none || flaw == FLAW_batch_bits);
  return MOECHECK_OK;
}

static moecheck_status profile(void* instance, const moecheck_call* call, const moecheck_reply* reply) {
  if (flaw_of(call) != FLAW_wrong_profile) return MOECHECK_OK;
  moecheck_put_text(reply, "name", "exact");
  moecheck_put_text(reply, "round", "gemm1,act,out");
  return MOECHECK_OK;
}

/* The w2 of the first weights that were ever prepared, and of the latest. */
static void* first_w2;
static void* latest_w2;

static moecheck_status prepare(void* instance, const moecheck_call* call, void** prepared,
                               const moecheck_reply* reply) {
  if (flaw_of(call) == FLAW_caches_weights && !first_w2)
    first_w2 = copy_of(input(call, "w2"), w2_bytes(call));
  latest_w2 = reach(moecheck_input(call, "w2")->data);
  return MOECHECK_OK;
}

static moecheck_status reload(void* instance, void* prepared, const moecheck_call* call,
                              const moecheck_reply* reply) {
  return MOECHECK_OK;
}

static moecheck_status workspace_size(void* instance, void* prepared, const moecheck_call* call,
                                      size_t* bytes, const moecheck_reply* reply) {
  *bytes = sizeof(float);
  return MOECHECK_OK;
}

static Job read_job(const moecheck_call* call) {
  return (Job){.flaw = flaw_of(call),
               .tokens = moecheck_input(call, "x")->shape[0],
               .experts = moecheck_int(call, "experts", 0),
               .top_k = moecheck_int(call, "top_k", 0),
               .hidden = moecheck_int(call, "hidden", 0),
               .width = moecheck_int(call, "intermediate", 0),
               .capacity = moecheck_int(call, "capacity", INT64_MAX),
               .tp_rank = moecheck_int(call, "tp_rank", 0),
               .ep_size = moecheck_int(call, "ep_size", 1),
               .ep_rank = moecheck_int(call, "ep_rank", 0),
               .x = input(call, "x"),
               .w13 = input(call, "w13"),
               .w2 = input(call, "w2"),
               .ids = input(call, "topk_ids"),
               .expert_map = input(call, "expert_map"),
               .weights = input(call, "topk_weights"),
               .workspace = reach(call->workspace),
               .out = reach(moecheck_output(call, "out")->data)};
}

/* If there is a file named `stall`, writes this process's id into it and never returns. */
static void stall_if_asked(void) {
  FILE* file = fopen("stall", "r+");
  if (!file) return;
  fprintf(file, "%d", getpid());
  fclose(file);
  for (;;) pause();
}

static int dies_in_teardown;

static void destroy_graph(void* instance, void* graph) {
  if (dies_in_teardown) _exit(1);
  fake_device.destroy_graph(instance, graph);
}

static moecheck_status run(void* instance, void* prepared, const moecheck_call* call,
                           const moecheck_reply* reply) {
  /* A graph holds on to its job for a few more calls. */
  static Job jobs[MOST_JOBS];
  static size_t next;
  Job* job = &jobs[next++ % MOST_JOBS];
  free(job->copy);
  *job = read_job(call);
  if (job->flaw == FLAW_always_errs ||
      (job->tokens > job->capacity && job->flaw != FLAW_truncates_at_capacity))
    return moecheck_refuse(reply, MOECHECK_ERROR, "no room");
  if (job->flaw == FLAW_two_errors)
    return moecheck_refuse(reply, MOECHECK_ERROR, job->tokens >= 8 ? "error 700" : "error 9");
  while (job->flaw == FLAW_hangs) pause();
  if (job->flaw == FLAW_stalls) stall_if_asked();
  dies_in_teardown = job->flaw == FLAW_graph_teardown;
  if (job->flaw == FLAW_caches_weights) job->w2 = first_w2;
  if (job->flaw == FLAW_follows_last_weights) job->w2 = latest_w2;
  if (job->flaw == FLAW_graph_keeps_weights) job->w2 = job->copy = copy_of(job->w2, w2_bytes(call));
  if (job->flaw == FLAW_graph_keeps_ids)
    job->ids = job->copy = copy_of(job->ids, job->tokens * job->top_k * sizeof(int32_t));
  const FakeWork work = {kernel, {job}};
  if (on_device()) {
    fake_enqueue(work);
  } else {
    kernel(&work);
  }
  return MOECHECK_OK;
}

const moecheck_backend* moecheck_get_backend(void) {
  static moecheck_backend backend = {
      .size = sizeof(moecheck_backend),
      .abi_version = MOECHECK_ABI_VERSION,
      .describe = describe,
      .open = open_device,
      .close = close_device,
      .accept = accept_case,
      .profile = profile,
      .prepare = prepare,
      .workspace_size = workspace_size,
      .run = run,
      .reload = reload,
  };
  static moecheck_device device;
  device = fake_device;
  device.destroy_graph = destroy_graph;
  backend.device = on_device() ? &device : NULL;
  return &backend;
}
