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

 private:
  void add(const Span& span) {
    if (span.bytes > 0) list_.push_back(span);
  }

  std::vector<Span> list_;
};

}  // namespace moecheck
