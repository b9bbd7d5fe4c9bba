// moecheck-reference CASE PROFILE OUTPUTS serves moecheck.reference() in Python: it runs the reference on a
// case file under a profile given as JSON text, and writes the outputs as safetensors.
#include <cstdio>
#include <exception>

#include "cases/files/json.h"
#include "cases/files/safetensors.h"
#include "cases/recorded_case.h"
#include "harness/check/profile_choice.h"
#include "reference/core/error.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

void run_reference(const char* case_path, const char* profile_text, const char* outputs_path) {
  const Problem problem = read_case_file(case_path).problem;
  const Params fields = params_from_json_text(profile_text, "the profile");
  const Profile profile = ProfileChoice().resolve(fields, problem).value();
  if (!is_complete(profile, problem)) refuse("the profile leaves open some field that decides this result");
  write_safetensors(outputs_path, run_op(problem, profile), {});
}

}  // namespace
}  // namespace moecheck

int main(int argc, char** argv) try {
  if (argc != 4) moecheck::refuse("moecheck-reference is started by moecheck.reference(), not by hand");
  moecheck::run_reference(argv[1], argv[2], argv[3]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return dynamic_cast<const moecheck::InputError*>(&error) != nullptr ? 2 : 1;
}
