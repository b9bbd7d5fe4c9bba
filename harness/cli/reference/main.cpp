// moecheck-reference CASE PROFILE STAGES OUTPUTS serves moecheck.reference() in Python: it runs the reference
// on a case file under a profile given as JSON text, and writes the outputs as safetensors.
#include <cstdio>
#include <exception>

#include "cases/files/json.h"
#include "cases/files/safetensors.h"
#include "cases/files/vector_file.h"
#include "reference/core/error.h"
#include "reference/ops/request.h"

int main(int argc, char** argv) try {
  using namespace moecheck;
  if (argc != 5) refuse("moecheck-reference is started by moecheck.reference(), not by hand");
  VectorFile file = read_vector_file(argv[1]);
  file.params.set("stages", std::string(argv[3]));
  const Params profile = params_from_json_text(argv[2], "the profile");
  write_safetensors(argv[4], run_request(file.params, file.inputs, profile), {});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return dynamic_cast<const moecheck::InputError*>(&error) != nullptr ? 2 : 1;
}
