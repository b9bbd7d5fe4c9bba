// moecheck-fuzzer --list                        names the targets
// moecheck-fuzzer --target=NAME --seeds=FOLDER  writes that target's first inputs
// moecheck-fuzzer --target=NAME ARGUMENT...     is libFuzzer, which passes over options with two dashes
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "cases/files/atomic_file.h"
#include "harness/backend/protocol/files.h"
#include "reference/core/names.h"
#include "reference/core/parallel.h"
#include "testing/fuzzers/target.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

FuzzTarget chosen_target;

std::vector<FuzzTarget> all_targets() {
  std::vector<FuzzTarget> all;
  for (const auto& part : {text_targets(), tensor_targets(), run_targets()}) {
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

std::optional<std::string_view> option_value(std::span<char*> arguments, std::string_view prefix) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(prefix)) return argument.substr(prefix.size());
  }
  return std::nullopt;
}

void write_seeds(const fs::path& folder) {
  fs::create_directories(folder);
  int number = 0;
  for (const std::string& seed : chosen_target.seeds()) {
    std::ofstream(folder / fmt::format("seed-{}", number++), std::ios::binary) << seed;
  }
  require(number > 0, "the target has seeds");
}

// False if no fuzzing is to follow.
bool start(std::span<char*> arguments) {
  set_thread_count(1);
  const std::vector<FuzzTarget> targets = all_targets();
  if (option_value(arguments, "--list")) {
    for (const FuzzTarget& target : targets) fmt::print("{}\n", target.name);
    return false;
  }
  chosen_target = find_by_name(targets, option_value(arguments, "--target=").value_or(""), "--target");
  const std::optional<std::string_view> folder = option_value(arguments, "--seeds=");
  if (folder) write_seeds(*folder);
  return !folder;
}

}  // namespace

void require(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(fmt::format("it is not so that {}", claim));
}

fs::path as_file(std::string_view bytes) {
  static const Descriptor file(memfd_create("input", MFD_CLOEXEC));
  if (ftruncate(file.get(), std::ssize(bytes)) != 0) throw_errno("cannot resize the input's file");
  write_at(file, 0, std::as_bytes(std::span(bytes)));
  return fmt::format("/proc/self/fd/{}", file.get());
}

Seeds stored_samples(std::string_view prefix) {
  Seeds files;
  for (const fs::path& path : fs::directory_iterator(MOECHECK_SOURCE_DIR "/harness/tests/samples")) {
    if (path.filename().native().starts_with(prefix)) files.push_back(read_text_file(path));
  }
  return files;
}

}  // namespace moecheck

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) try {
  if (!moecheck::start({*arguments, static_cast<size_t>(*count)})) std::exit(0);
  return 0;
} catch (const moecheck::InputError& error) {
  fmt::print(stderr, "{}\n", error.what());
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  moecheck::chosen_target.run({bytes, size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
