// What Python asks of moecheck in its own process. A request is a JSON object with tensors, and so is its
// answer.
//
//   reference {params, profile}      -> the outputs, and the stages in params
//   judge {params, profile, arch}    with "out" among the tensors -> {result, report}
//   load {file, profile}             -> as judge, with {params, shrunk_case}, and the file's tensors after
//   "input."
//                                       and "output."; of a layer also its stages after "expected."
//
// Of a failure that has wrong elements, the last two also give {stage} and the tensors "expected" and
// "wrong".
#pragma once

#include "json/tree.h"
#include "reference/core/tensor.h"

namespace moecheck {

struct EntryMessage {
  Json fields;
  TensorMap tensors;
};

// Throws InputError.
EntryMessage answer_request(const EntryMessage& request);

}  // namespace moecheck
