#pragma once

#include "cases/case.h"
#include "harness/worker/regions.h"

namespace moecheck {

// The tensors of one call, as they go to the worker and come back. Only the harness judges them.
class Frame {
 public:
  // The op's results and these stages; refuses a stage that the op does not have.
  Frame(const Case& test, const std::vector<std::string>& stages);

  const Request& request() const { return request_; }  // with the regions alone
  int64_t file_size() const { return planner_.file_size(); }
  bool is_result(const std::string& name) const { return results_.contains(name); }

  // A new file with the inputs and all guards.
  Descriptor write() const;

  TensorMap read_outputs(const Descriptor& file, const std::vector<std::string>& written) const;
  // A sentence for each buffer that came back with changed guards, or is an input and changed.
  std::vector<std::string> violations(const Descriptor& file, bool in_place) const;

 private:
  TensorMap inputs_;
  TensorTypes results_;
  RegionPlanner planner_;
  Request request_;
};

// Whether some element is `poison` in every byte.
bool holds_poison(const Tensor& tensor, uint8_t poison);

// The sentence for the elements that kept their poison in two runs with different poisons; empty if none did.
std::string describe_unwritten(const std::string& name, const Tensor& first, uint8_t first_poison,
                               const Tensor& second, uint8_t second_poison);

}  // namespace moecheck
