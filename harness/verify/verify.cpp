#include "harness/verify/verify.h"

#include <cstdio>
#include <map>

#include "cases/checkpoints/checkpoint.h"
#include "cases/files/about_file.h"
#include "cases/files/find_cases.h"
#include "cases/files/vector_file.h"
#include "harness/progress.h"
#include "harness/verify/checkpoint_op.h"
#include "harness/verify/match.h"
#include "harness/verify/vector_op.h"
#include "reference/core/file_error.h"
#include "reference/core/names.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kUnreadable = "(unreadable)";

struct Counts {
  int64_t passed = 0;
  int64_t failed = 0;
  int64_t errors = 0;
};

// The file that states the outputs: a checkpoint has one beside its weights.
fs::path expected_file(const fs::path& path) {
  if (!is_checkpoint_folder(path)) return path;
  std::error_code error;
  if (!fs::exists(path / kExpectedFile, error)) {
    refuse_file(path.native(),
                "it has no {} to verify against; 'moecheck check' runs a checkpoint without one",
                kExpectedFile);
  }
  return path / kExpectedFile;
}

// Files of the op "gemm" state the type of their result only by storing it so.
void narrow_gemm_results(TensorMap& actual, const TensorMap& stored) {
  for (auto& [name, tensor] : actual) {
    if (tensor.dtype() == DType::F32 && find_tensor(stored, name).dtype() == DType::BF16) {
      tensor = encode_all(kBf16, tensor.shape(), tensor.values<float>());
    }
  }
}

std::optional<std::string> verify_file(const fs::path& path, const VectorFile& file,
                                       const std::vector<VectorOp>& ops) {
  Expectation expected{file.metadata_params("match"), file.params, file.outputs};
  if (!expected.match.has("rule"))
    refuse("its metadata 'match' states no rule, so there is nothing to judge it by");
  check_expectation(expected);
  const VectorOp op = file.op == kCheckpointOp ? checkpoint_vector_op(path, file.metadata)
                                               : find_by_name(ops, printable(file.op), "op");
  Params params = file.params;
  params.erase("error");  // it repeats the rule "refused", and the op must not know the answer
  TensorMap actual;
  try {
    actual = op.run(params, file.inputs);
  } catch (const InputError&) {
    if (expects_refusal(expected)) return std::nullopt;
    throw;
  }
  if (op.name == "gemm") narrow_gemm_results(actual, file.outputs);
  return find_mismatch(expected, actual);
}

class Verification {
 public:
  explicit Verification(const std::vector<VectorOp>& ops) : ops_(ops) {}

  // Whether there was anything to find.
  bool add(const fs::path& path) {
    try {
      const std::vector<fs::path> found = find_cases(path);
      if (found.empty())
        fmt::print("NONE   {}: it holds no .safetensors file and no checkpoint\n", path.native());
      files_.insert(files_.end(), found.begin(), found.end());
      return !found.empty();
    } catch (const InputError& error) {
      record_error(kUnreadable, error.what());
      return true;
    }
  }

  void run() {
    ProgressBar bar(std::ssize(files_));
    for (size_t done = 0; done < files_.size(); ++done) {
      bar.show(static_cast<int64_t>(done), printable(files_[done].filename().native()));
      run_one(files_[done], bar);
    }
  }

  Counts print_counts() const {
    Counts total;
    if (by_op_.empty()) return total;
    constexpr std::string_view kRow = "{:<28}{:>8}{:>8}{:>8}\n";
    fmt::print(kRow, "op", "passed", "failed", "errors");
    for (const auto& [op, counts] : by_op_) {
      fmt::print(kRow, op, counts.passed, counts.failed, counts.errors);
      total = {total.passed + counts.passed, total.failed + counts.failed, total.errors + counts.errors};
    }
    fmt::print("\n{} passed, {} failed, {} could not be checked\n", total.passed, total.failed, total.errors);
    return total;
  }

 private:
  void run_one(const fs::path& path, ProgressBar& bar) {
    std::string op(kUnreadable);
    try {
      const fs::path expected = expected_file(path);
      const VectorFile file = read_vector_file(expected);
      op = printable(file.op, 60);
      const std::optional<std::string> mismatch =
          about_file(path, [&] { return verify_file(expected, file, ops_); });
      if (!mismatch) {
        ++by_op_[op].passed;
        return;
      }
      ++by_op_[op].failed;
      bar.clear();
      fmt::print("FAIL   {}\n  {}\n\n", path.native(), join(split_list(*mismatch, '\n'), "\n  "));
    } catch (const InputError& error) {
      bar.clear();
      record_error(op, error.what());
    } catch (const std::exception& error) {
      bar.clear();
      record_error(op, fmt::format("{}: the reference failed on it: {}", path.native(), error.what()));
    }
    std::fflush(stdout);
  }

  void record_error(std::string_view op, std::string_view message) {
    constexpr size_t kLongestMessage = 4000;
    ++by_op_[std::string(op)].errors;
    std::fflush(stdout);
    fmt::print(stderr, "ERROR  {}\n\n", printable(message, kLongestMessage));
  }

  const std::vector<VectorOp>& ops_;
  std::vector<fs::path> files_;
  std::map<std::string, Counts> by_op_;
};

}  // namespace

ExitCode run_verify(const std::vector<fs::path>& paths, const std::vector<VectorOp>& ops) {
  Verification verification(ops);
  bool found_all = !paths.empty();
  for (const fs::path& path : paths) found_all &= verification.add(path);
  verification.run();
  const Counts total = verification.print_counts();
  if (total.errors > 0) return ExitCode::BadInput;
  if (total.failed > 0) return ExitCode::Failed;
  if (total.passed == 0) fmt::print("nothing was checked\n");
  return found_all ? ExitCode::Passed : ExitCode::NothingChecked;
}

}  // namespace moecheck
