/* A backend for testing the worker. It computes no layer: out = x XOR the last element of w2, bitwise.
 * Its tactics misbehave, and $MISBEHAVE names the default one. VARIANT_* selects faults of the library. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "batching_device.h"

// clang-format off
#define BEHAVIOURS(X) \
  X(good) X(zeros) X(crash) X(hang) X(exit) X(flood) X(garbage) X(bad_json) X(close_socket) X(error) \
  X(refuse) X(bad_reply) X(fork_and_hang) X(fork_and_crash) X(overrun) X(underrun) X(skip_row) \
  X(change_input) X(in_place) X(change_padding) X(ignore_stride) X(change_weight) X(weight_overrun) \
  X(workspace_overrun) X(stale_workspace) X(huge_workspace) X(first_call_only) X(device_fault) \
  X(synchronizes) X(out_of_memory) X(signal_group) X(marks) X(wrong_id) X(kill_supervisor) \
  X(fork_and_kill_group) X(register_and_crash) X(default_stream)
// clang-format on
#define AS_ENUMERATOR(name) TACTIC_##name,
#define AS_NAME(name) #name,
#define AS_LIST(name) "," #name

enum { BEHAVIOURS(AS_ENUMERATOR) TACTIC_COUNT };
enum { WORKER_SOCKET = 3, WORKSPACE_BYTES = 100 };

#if defined(VARIANT_BATCHING)
#define DEVICE batching_device()
#define RESOLVE(address) fake_resolve(address)
#elif defined(VARIANT_DEVICE)
#define DEVICE (&fake_device)
#define RESOLVE(address) fake_resolve(address)
#else
#define DEVICE NULL
#define RESOLVE(address) (address)
#endif

static int prepare_count;

static size_t tactic_of(const moecheck_call* call) {
  static const char* const names[] = {BEHAVIOURS(AS_NAME)};
  size_t tactic = 0;
  while (tactic < TACTIC_COUNT && strcmp(names[tactic], call->tactic) != 0) ++tactic;
  return tactic;
}

static void describe(const moecheck_reply* reply) {
  const char* only = getenv("MISBEHAVE");
  const char* layout = getenv("MISBEHAVE_LAYOUT");
  moecheck_put_text(reply, "name", "misbehaving");
  moecheck_put_text(reply, "version", "1\x1b[2J\xff");
  moecheck_put_text(reply, "tactics", only ? only : BEHAVIOURS(AS_LIST));
  moecheck_put_bool(reply, "deterministic", 1);
  moecheck_put_int(reply, "multiple.hidden", 8);
  if (layout) moecheck_put_text(reply, "layout", layout);
}

static moecheck_status open_device(int32_t device_index, void** instance, const moecheck_reply* reply) {
#ifdef VARIANT_NO_DEVICE
  return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "no such chip here");
#endif
  moecheck_put_text(reply, "device", "test device");
  return MOECHECK_OK;
}

static void close_device(void* instance) {
#ifdef VARIANT_DEVICE
  printf("closed with %d objects alive after %d prepares\n", fake_live_objects(), prepare_count);
#endif
}

static moecheck_status accept_case(void* instance, const moecheck_call* call, const moecheck_reply* reply) {
  const size_t tactic = tactic_of(call);
  if (!moecheck_input(call, "w2")) return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "only layers");
  if (tactic == TACTIC_refuse) return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "not today");
  if (tactic == TACTIC_bad_reply) moecheck_put_text(reply, "deterministic", "mostly");
  if (tactic == TACTIC_in_place) moecheck_put_bool(reply, "in_place", 1);
  moecheck_put_text(reply, "stages", "act,no_such_stage");
  return MOECHECK_OK;
}

static moecheck_status profile(void* instance, const moecheck_call* call, const moecheck_reply* reply) {
  moecheck_put_text(reply, "combine", "f32");
  return MOECHECK_OK;
}

static moecheck_status prepare(void* instance, const moecheck_call* call, void** prepared,
                               const moecheck_reply* reply) {
  ++prepare_count;
  return MOECHECK_OK;
}

static moecheck_status reload(void* instance, void* prepared, const moecheck_call* call,
                              const moecheck_reply* reply) {
  return MOECHECK_OK;
}

static moecheck_status workspace_size(void* instance, void* prepared, const moecheck_call* call,
                                      size_t* bytes, const moecheck_reply* reply) {
  *bytes = tactic_of(call) == TACTIC_huge_workspace ? (size_t)1 << 41 : WORKSPACE_BYTES;
  return MOECHECK_OK;
}

static void kernel(const FakeWork* work) {
  static int calls;
  uint16_t* x = RESOLVE(work->memory[0]);
  uint16_t* last_weight = RESOLVE(work->memory[1]);
  uint16_t* out = RESOLVE(work->memory[2]);
  uint16_t* workspace = RESOLVE(work->memory[3]);
  const size_t tactic = work->number[0], tokens = work->number[1], hidden = work->number[2];
  const size_t stride = tactic == TACTIC_ignore_stride ? hidden : work->number[3];
  if (tactic == TACTIC_first_call_only && ++calls > 1) return;

  for (size_t t = 0; t < tokens - (tactic == TACTIC_skip_row); ++t) {
    for (size_t h = 0; h < hidden; ++h) {
      out[t * hidden + h] = tactic == TACTIC_zeros ? 0 : x[t * stride + h] ^ *last_weight;
    }
  }
  switch (tactic) {
    case TACTIC_overrun:
      out[tokens * hidden + 2] = 0;
      break;
    case TACTIC_underrun:
      out[-1] = 0;
      break;
    case TACTIC_in_place:
    case TACTIC_change_input:
      x[stride + 3] ^= 1;
      break;
    case TACTIC_change_padding:
      x[stride + hidden] = 0;
      break;
    case TACTIC_change_weight:
      *last_weight ^= 1;
      break;
    case TACTIC_weight_overrun:
      last_weight[1] = 0;
      break;
    case TACTIC_workspace_overrun:
      workspace[WORKSPACE_BYTES / 2] = 0;
      break;
    case TACTIC_stale_workspace:
      out[0] = workspace[7] >> 1;
      break;
#ifdef VARIANT_DEVICE
    case TACTIC_device_fault:
      fake_fault();
      break;
#endif
    default:
      break;
  }
}

static void hang(void) {
  for (;;) pause();
}

static void scribble_on_socket(const char* bytes, size_t count) {
  if (write(WORKER_SOCKET, bytes, count) < 0) abort();
}

/* Returns once the child has left this process group, as a compile server does. */
static pid_t start_daemon(void) {
  const pid_t child = fork();
  if (child == 0 && setsid() > 0) hang();
  if (child <= 0) abort();
  while (getpgid(child) != child) usleep(1000);
  return child;
}

/* As the kernel ends the process that it was told to pick first. */
static void run_out_of_memory(void) {
  char score[8] = "";
  FILE* file = fopen("/proc/self/oom_score_adj", "r");
  if (file && fgets(score, sizeof(score), file)) printf("oom_score_adj %s", score);
  raise(SIGKILL);
}

/* Well formed, but the answer to no request. */
static void answer_unasked(void) {
  char message[] = "....{\"id\":0,\"status\":\"ok\",\"fields\":{},\"samples\":[]}";
  const uint32_t length = sizeof(message) - 1 - sizeof(length);
  memcpy(message, &length, sizeof(length));
  scribble_on_socket(message, sizeof(message) - 1);
}

/* As LLVM's OpenMP runtime does. */
static void register_in_shared_memory(void) {
  char name[64];
  snprintf(name, sizeof(name), "/__KMP_REGISTERED_LIB_%d_%u", getpid(), getuid());
  if (shm_open(name, O_CREAT | O_RDWR, 0600) >= 0) printf("registered %s\n", name);
}

static void abuse_process(size_t tactic) {
  if (tactic == TACTIC_register_and_crash) {
    register_in_shared_memory();
    raise(SIGSEGV);
  }
  if (tactic == TACTIC_fork_and_hang || tactic == TACTIC_fork_and_crash ||
      tactic == TACTIC_fork_and_kill_group) {
    printf("pids %d %d\n", getpid(), start_daemon());
  }
  switch (tactic) {
    case TACTIC_crash:
      puts("about to crash"); /* fall through */
    case TACTIC_fork_and_crash:
      raise(SIGSEGV);
      break;
    case TACTIC_hang:
    case TACTIC_fork_and_hang:
      hang();
      break;
    case TACTIC_out_of_memory:
      run_out_of_memory();
      break;
    case TACTIC_signal_group:
      kill(0, SIGTERM);
      break;
    case TACTIC_fork_and_kill_group:
      kill(0, SIGKILL);
      break;
    case TACTIC_exit:
      exit(0);
    case TACTIC_flood:
      for (;;) printf("%60000s", "flood");
    case TACTIC_garbage:
      scribble_on_socket("garbage", 7);
      break;
    case TACTIC_bad_json:
      scribble_on_socket("\2\0\0\0[]", 6);
      break;
    case TACTIC_wrong_id:
      answer_unasked();
      break;
    case TACTIC_kill_supervisor:
      printf("pids %d %d\n", getpid(), getppid());
      kill(getppid(), SIGKILL);
      hang();
      break;
    case TACTIC_close_socket:
      close(WORKER_SOCKET);
      break;
    default:
      break;
  }
}

static moecheck_status run(void* instance, void* prepared, const moecheck_call* call,
                           const moecheck_reply* reply) {
  const size_t tactic = tactic_of(call);
  abuse_process(tactic);
  if (tactic == TACTIC_error) return moecheck_refuse(reply, MOECHECK_ERROR, "launch failed");
  const DLTensor* x = moecheck_input(call, "x");
  const DLTensor* w2 = moecheck_input(call, "w2");
  const FakeWork work = {kernel,
                         {x->data, (uint16_t*)w2->data + w2->shape[0] * w2->strides[0] - 1,
                          moecheck_output(call, "out")->data, call->workspace},
                         {tactic, x->shape[0], x->shape[1], x->strides[0]}};
#ifdef VARIANT_BATCHING
  printf("run after %d allocations\n", batching_allocations());
  if (tactic == TACTIC_default_stream) {
    batching_enqueue_on_default_stream(work);
    return MOECHECK_OK;
  }
#endif
#ifdef VARIANT_DEVICE
  for (int launch = 0; launch < (tactic == TACTIC_marks ? 3 : 1); ++launch) {
    fake_enqueue(work);
    if (tactic == TACTIC_marks) moecheck_mark(call, launch == 1 ? "act, quantized" : "gemm");
  }
  if (tactic == TACTIC_synchronizes) return fake_device.synchronize(instance, call->stream);
#else
  kernel(&work);
#endif
  return MOECHECK_OK;
}

#ifdef VARIANT_NO_SYMBOL
#define moecheck_get_backend misspelled_get_backend
#endif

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
  backend.device = DEVICE;
#ifdef VARIANT_WRONG_ABI
  backend.abi_version = 99;
#endif
  /* As if built against a header that ended before reload(). */
  if (getenv("MISBEHAVE_SHORT_TABLE")) backend.size = offsetof(moecheck_backend, reload);
  return &backend;
}
