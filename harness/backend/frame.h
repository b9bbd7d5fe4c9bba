#pragma once

#include "cases/case.h"
#include "harness/backend/regions.h"
#include "reports/failure.h"

namespace moecheck {

// The tensors of one call, as they go to the worker and come back. Only the harness judges them.
class Frame {
 public:
  // The op's results and these stages; refuses a stage that the op does not have.
  Frame(const Case& test, const std::vector<std::string>& stages);

  const Request& request() const { return request_; }  // with the regions alone
  int64_t file_size() const { return planner_.file_size(); }
  bool is_result(const std::string& name) const { return results_.contains(name); }

  // Writes the inputs and all guards.
  void write(const Mapping& file) const;
  // Rewrites the first real row of the op's data, rotated by so many elements. Returns the options that make
  // a sample load it.
  Params rotate_first_row(const Mapping& file, int64_t places) const;

  // Puts what a layer's `out` should be in its place in the file, for the worker to compare calls with.
  void write_expected(const Mapping& file, const Tensor& out) const;
  // In the problem's form.
  TensorMap read_outputs(const Mapping& file, const std::vector<std::string>& written) const;
  // Each buffer that came back with changed guards, or is an input and changed.
  std::vector<cause::DamagedBuffer> violations(const Mapping& file, bool in_place) const;

 private:
  // In the kernel's form, which is made when it is first needed.
  const TensorMap& inputs() const;

  Problem problem_;
  mutable std::optional<TensorMap> inputs_;
  mutable std::optional<int64_t> first_row_;
  TensorTypes results_;
  RegionPlanner planner_;
  Request request_;
};

// The input that timed calls vary, of a problem or of its kernel's form; empty if there are no tokens.
std::string data_input(const TensorMap& inputs);
// That input, with each row of its first and last token in another order.
Tensor with_rotated_ends(const Tensor& data);

// Whether some element is `poison` in every byte.
bool holds_poison(const Tensor& tensor, uint8_t poison);

// Of the elements that kept their poison in two runs with different poisons, if any did.
std::optional<Failure> find_unwritten(const std::string& name, const Tensor& first, uint8_t first_poison,
                                      const Tensor& second, uint8_t second_poison);

}  // namespace moecheck
