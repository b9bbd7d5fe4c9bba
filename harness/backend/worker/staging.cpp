#include "harness/backend/worker/staging.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "harness/backend/protocol/pieces.h"

namespace moecheck {
namespace {

constexpr size_t kSpanAlignment = 16;

// Part of a copy, and its place in the pinned memory.
struct StagedPart {
  const Spans::Span* span;
  int64_t done;  // of the span's bytes, before this part
  int64_t place;
  int64_t bytes;
};

void copy_piece(const StagedPart& part, std::byte* pinned, int64_t from, int64_t to) {
  const Spans::Span& span = *part.span;
  const int64_t at = part.done + from - part.place;
  std::byte* host = static_cast<std::byte*>(span.host) + at;
  if (span.action == MOECHECK_TO_HOST) {
    std::memcpy(host, pinned + from, to - from);
  } else if (span.file == nullptr ||
             pread(span.file->get(), pinned + from, to - from, span.offset + at) != to - from) {
    std::memcpy(pinned + from, host, to - from);
  }
}

// The host's side of those that go one way.
void copy_parts(const std::vector<StagedPart>& parts, int32_t action, std::byte* pinned) {
  int64_t end = 0;
  for (const StagedPart& part : parts) end = part.span->action == action ? part.place + part.bytes : end;
  in_pieces(end, [&](int64_t at, int64_t count) {
    for (const StagedPart& part : parts) {
      const int64_t from = std::max(at, part.place);
      const int64_t to = std::min(at + count, part.place + part.bytes);
      if (part.span->action == action && from < to) copy_piece(part, pinned, from, to);
    }
  });
}

}  // namespace

bool transfer_staged(const Spans& spans, std::byte* pinned,
                     const std::function<bool(std::span<const moecheck_span>)>& transfer) {
  std::vector<moecheck_span> batch;
  std::vector<StagedPart> parts;
  size_t used = 0;
  bool as_expected = true;
  const auto flush = [&] {
    copy_parts(parts, MOECHECK_TO_DEVICE, pinned);
    as_expected &= transfer(batch);
    copy_parts(parts, MOECHECK_TO_HOST, pinned);
    batch.clear();
    parts.clear();
    used = 0;
  };
  for (const Spans::Span& span : spans.list()) {
    if (span.action == MOECHECK_FILL || span.action == MOECHECK_EXPECT) {
      batch.push_back(static_cast<const moecheck_span&>(span));
      continue;
    }
    for (size_t done = 0; done < span.bytes;) {
      if (used + kSpanAlignment >= kStagingBytes) flush();
      std::byte* device = static_cast<std::byte*>(span.device) + done;
      used += (reinterpret_cast<uintptr_t>(device) - used) % kSpanAlignment;
      const size_t bytes = std::min(span.bytes - done, kStagingBytes - used);
      batch.push_back({span.action, 0, device, pinned + used, bytes});
      parts.push_back(
          {&span, static_cast<int64_t>(done), static_cast<int64_t>(used), static_cast<int64_t>(bytes)});
      used += bytes;
      done += bytes;
    }
  }
  flush();
  return as_expected;
}

}  // namespace moecheck
