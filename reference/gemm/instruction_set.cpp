#include "reference/gemm/instruction_set.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>

namespace moecheck {
namespace {

InstructionSet best_of_this_cpu() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return InstructionSet::Portable;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? InstructionSet::Avx512 : InstructionSet::Avx2;
#else
  return InstructionSet::Portable;
#endif
}

InstructionSet cap_from_environment() {
  const char* name = std::getenv("MOECHECK_ISA");
  if (name == nullptr || *name == '\0') return InstructionSet::Avx512;
  return EnumNames<InstructionSet, 3>{"MOECHECK_ISA", kInstructionSetNames.names}.parse(name);
}

std::atomic<InstructionSet>& current_cap() {
  static std::atomic<InstructionSet> cap = cap_from_environment();
  return cap;
}

}  // namespace

InstructionSet instruction_set() { return std::min(best_of_this_cpu(), current_cap().load()); }

void cap_instruction_set(InstructionSet cap) { current_cap() = cap; }

}  // namespace moecheck
