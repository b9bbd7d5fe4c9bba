#pragma once

#include <moecheck/backend.h>

#include <vector>

#include "harness/backend/protocol/files.h"

namespace moecheck {

// Copies, fills and comparisons that the device gets together, in one round trip. No two may overlap.
class Spans {
 public:
  // Its host memory is not pinned.
  struct Span : moecheck_span {
    const Descriptor* file = nullptr;  // which holds the bytes of an upload too, at `offset`
    int64_t offset = 0;

    bool is_copy() const { return action == MOECHECK_TO_DEVICE || action == MOECHECK_TO_HOST; }
  };

  // With a file they may be read from there, which spares mapping and unmapping each page of it.
  void upload(void* to, const void* from, size_t bytes, const Descriptor* file = nullptr,
              int64_t offset = 0) {
    add({{MOECHECK_TO_DEVICE, 0, to, const_cast<void*>(from), bytes}, file, offset});
  }
  void download(void* to, const void* from, size_t bytes) {
    add({{MOECHECK_TO_HOST, 0, const_cast<void*>(from), to, bytes}});
  }
  void fill(void* memory, uint8_t value, size_t bytes) {
    add({{MOECHECK_FILL, value, memory, nullptr, bytes}});
  }
  void expect(void* memory, uint8_t value, size_t bytes) {
    add({{MOECHECK_EXPECT, value, memory, nullptr, bytes}});
  }

  const std::vector<Span>& list() const { return list_; }
  size_t copied_bytes() const { return copied_bytes_; }

 private:
  void add(const Span& span) {
    if (span.bytes > 0) list_.push_back(span);
    if (span.is_copy()) copied_bytes_ += span.bytes;
  }

  std::vector<Span> list_;
  size_t copied_bytes_ = 0;
};

}  // namespace moecheck
