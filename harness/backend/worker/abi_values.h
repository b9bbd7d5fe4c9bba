// Our values in the forms of the C ABI.
#pragma once

#include <moecheck/backend.h>

#include <span>
#include <vector>

#include "harness/backend/protocol/messages.h"

namespace moecheck {

// Collects what a backend replies.
class Answers {
 public:
  Answers();
  Answers(const Answers&) = delete;
  Answers& operator=(const Answers&) = delete;

  const moecheck_reply* reply() const { return &reply_; }
  const Params& values() const { return values_; }
  // Throws a Refusal with the backend's message unless `status`, which `function` returned, is MOECHECK_OK.
  void check(moecheck_status status, std::string_view function) const;

 private:
  Params values_;
  moecheck_reply reply_;
};

// `region` must outlive the result.
moecheck_tensor abi_tensor(const Region& region, void* data, DLDevice device);

// A moecheck_call with the arrays that it points to. `request` must outlive it.
class AbiCall {
 public:
  AbiCall(const Request& request, const Params& params, std::vector<moecheck_tensor> inputs,
          std::vector<moecheck_tensor> outputs, void* stream);
  AbiCall(const AbiCall&) = delete;
  AbiCall& operator=(const AbiCall&) = delete;

  void set_workspace(void* memory, size_t bytes);
  const moecheck_call* get() const { return &call_; }

 private:
  std::string tactic_;
  std::vector<moecheck_param> params_;
  std::vector<moecheck_tensor> inputs_;
  std::vector<moecheck_tensor> outputs_;
  moecheck_call call_;
};

}  // namespace moecheck
