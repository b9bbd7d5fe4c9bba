// moecheck's CPU reference as a library, for a kernel's own tests. In CMake:
//
//   find_package(moecheck REQUIRED)
//   target_link_libraries(my_test PRIVATE moecheck::reference)
//
// docs/ops.md names each op's tensors and parameters. Results are the same bits on every machine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#pragma GCC visibility push(default)

namespace moecheck::reference {

// Thrown for tensors, parameters or a profile that are wrong, and on a thread that flushes subnormals or does
// not round to nearest. The message names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The type of a tensor's elements. FP8, FP4 and e8m0 codes are passed as U8.
enum class DType { U8, I8, I32, I64, F16, BF16, F32 };

// A contiguous row-major array in host memory, which the caller owns.
struct View {
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  const void* data = nullptr;
};

// A contiguous row-major array that owns its bytes. The ops return these.
struct Tensor {
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;

  operator View() const { return {dtype, shape, bytes.data()}; }
};

using Inputs = std::map<std::string, View>;
using Outputs = std::map<std::string, Tensor>;
using Params = std::map<std::string, std::variant<bool, int64_t, double, std::string>>;

// Each function below computes one op. `profile` says which arithmetic to imitate, in the fields of
// docs/profiles.md, and its "name" may name a known profile to start from. Whatever it leaves open is
// computed exactly and rounded once.

// Sizes are read from the tensors. The parameter "stages" asks for intermediates too, as in "gemm1,act".
Outputs moe_layer(const Inputs& tensors, const Params& params, const Params& profile = {});
Outputs route(const Inputs& tensors, const Params& params, const Params& profile = {});
Outputs quantize(const Inputs& tensors, const Params& params, const Params& profile = {});
Outputs gemm(const Inputs& tensors, const Params& params, const Params& profile = {});
Outputs activation(const Inputs& tensors, const Params& params, const Params& profile = {});
Outputs layout(const Inputs& tensors, const Params& params);
// These are the ops of docs/expert-parallel.md.
Outputs experts(const Inputs& tensors, const Params& params, const Params& profile = {});
Outputs align(const Inputs& tensors, const Params& params);
Outputs activation_quantize(const Inputs& tensors, const Params& params, const Params& profile = {});
Outputs combine(const Inputs& tensors, const Params& params, const Params& profile = {});

// These convert between plain numbers and tensors of F32, BF16 or F16. They round to nearest even.
Tensor from_floats(DType dtype, const std::vector<int64_t>& shape, const std::vector<float>& values);
std::vector<float> to_floats(const View& tensor);

}  // namespace moecheck::reference

#pragma GCC visibility pop
