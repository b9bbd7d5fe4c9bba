// Routing that a live model chose, for a layer whose weights and tokens are generated.
#pragma once

#include <filesystem>

#include "cases/generate/case_line.h"

namespace moecheck {

class RecordedRouting {
 public:
  // Any .safetensors file with `topk_ids` [tokens, top_k], and perhaps `topk_weights`.
  explicit RecordedRouting(std::filesystem::path path);

  int64_t tokens() const { return ids_.dim(0); }
  // The line's case, routed as the file's first tokens were.
  Case apply_to(const CaseLine& line) const;

 private:
  std::filesystem::path path_;
  Tensor ids_;      // I64
  Tensor weights_;  // F32, or absent
};

}  // namespace moecheck
