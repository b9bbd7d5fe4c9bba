// glibc has this from 2.32 on. A failure's signal is part of its identity, so every build must name it alike.
#include <csignal>

inline const char* sigabbrev_np(int number) {
#define NAMED(name) \
  if (number == SIG##name) return #name;
  NAMED(HUP) NAMED(INT) NAMED(QUIT) NAMED(ILL) NAMED(TRAP) NAMED(ABRT) NAMED(BUS) NAMED(FPE)
  NAMED(KILL) NAMED(USR1) NAMED(SEGV) NAMED(USR2) NAMED(PIPE) NAMED(ALRM) NAMED(TERM) NAMED(STKFLT)
  NAMED(CHLD) NAMED(CONT) NAMED(STOP) NAMED(TSTP) NAMED(TTIN) NAMED(TTOU) NAMED(URG) NAMED(XCPU)
  NAMED(XFSZ) NAMED(VTALRM) NAMED(PROF) NAMED(WINCH) NAMED(POLL) NAMED(PWR) NAMED(SYS)
#undef NAMED
  return nullptr;
}
