/* The backend `cpu`, whose tactics each make one rank go wrong in their own way. */
#include <dlfcn.h>
#include <moecheck/backend.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { kFaultyRank = 2, kDelayMicroseconds = 50000 };

static const moecheck_backend* cpu;
static moecheck_backend faulty;

static void describe(const moecheck_reply* reply) {
  moecheck_put_text(reply, "name", "faulty_ranks");
  moecheck_put_bool(reply, "collective", 1);
  moecheck_put_text(reply, "tactics", "killed,errs,hangs,suspended,idles,wrong,unwritten,slow,races,none");
}

static int suffers(const moecheck_call* call, const char* fault) {
  return moecheck_int(call, "ep_rank", 0) == kFaultyRank && strcmp(call->tactic, fault) == 0;
}

/* Leaves a file that tells a test that the call is under way. */
static void hang(void) {
  FILE* file = fopen("hanging", "w");
  if (file != NULL) fclose(file);
  for (;;) pause();
}

static moecheck_status run(void* instance, void* prepared, const moecheck_call* call,
                           const moecheck_reply* reply) {
  const int64_t tokens = moecheck_input(call, "x")->shape[0];
  uint16_t* out = moecheck_output(call, "out")->data;
  if (suffers(call, "killed")) raise(SIGKILL);
  if (suffers(call, "errs")) return moecheck_refuse(reply, MOECHECK_ERROR, "out of luck");
  if (suffers(call, "hangs")) hang();
  if (suffers(call, "suspended")) raise(SIGSTOP);
  if (tokens == 0 && strcmp(call->tactic, "idles") == 0) return MOECHECK_OK;

  const uint16_t before = tokens > 0 ? out[0] : 0;
  const moecheck_status status = cpu->run(instance, prepared, call, reply);
  if (suffers(call, "wrong") && tokens > 0) out[0] ^= 0x4000;
  if (suffers(call, "unwritten") && tokens > 0) out[0] = before;
  static unsigned calls = 0;
  if (suffers(call, "races") && tokens > 256 && ++calls % 10 == 0) out[1] ^= 0x4000;
  if (suffers(call, "slow")) usleep(kDelayMicroseconds);
  return status;
}

const moecheck_backend* moecheck_get_backend(void) {
  const moecheck_backend* (*get_cpu)(void) = NULL;
  *(void**)&get_cpu = dlsym(dlopen(CPU_BACKEND, RTLD_NOW), "moecheck_get_backend");
  cpu = get_cpu();
  faulty = *cpu;
  faulty.describe = describe;
  faulty.run = run;
  return &faulty;
}
