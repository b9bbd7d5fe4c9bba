#include "harness/backend/worker/staging.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "harness/backend/protocol/pieces.h"

namespace moecheck {
namespace {

constexpr size_t kSpanAlignment = 16;
constexpr size_t kUsualStagingBytes = size_t{32} << 20;
constexpr size_t kLargeStagingBytes = size_t{256} << 20;
// The first batch's copy and the last one's transfer overlap with nothing, but each batch is a round trip.
constexpr size_t kBatchesWanted = 8;
constexpr size_t kLeastBatchBytes = size_t{1} << 20;

// Part of a copy, and its place in its batch's pinned memory.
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

struct Batch {
  std::byte* pinned = nullptr;
  std::vector<moecheck_span> spans;
  std::vector<StagedPart> parts;

  // Of the last copy that goes this way.
  int64_t end(int32_t action) const {
    int64_t end = 0;
    for (const StagedPart& part : parts) end = part.span->action == action ? part.place + part.bytes : end;
    return end;
  }

  // The host's side of the copies that go this way, in a range of the pinned memory.
  void copy(int32_t action, int64_t at, int64_t count) const {
    for (const StagedPart& part : parts) {
      const int64_t from = std::max(at, part.place);
      const int64_t to = std::min(at + count, part.place + part.bytes);
      if (part.span->action == action && from < to) copy_piece(part, pinned, from, to);
    }
  }
};

// They take turns at the two halves of `pinned`.
std::vector<Batch> plan_batches(const Spans& spans, std::span<std::byte> pinned) {
  const size_t half = pinned.size() / 2;
  const size_t room = std::min(std::max(spans.copied_bytes() / kBatchesWanted, kLeastBatchBytes), half);
  std::vector<Batch> batches{{pinned.data()}};
  size_t used = 0;
  for (const Spans::Span& span : spans.list()) {
    if (!span.is_copy()) batches.back().spans.push_back(static_cast<const moecheck_span&>(span));
    for (size_t done = 0; span.is_copy() && done < span.bytes;) {
      if (used + kSpanAlignment >= room) {
        batches.push_back({&pinned[batches.size() % 2 * half]});
        used = 0;
      }
      Batch& batch = batches.back();
      std::byte* device = static_cast<std::byte*>(span.device) + done;
      used += (reinterpret_cast<uintptr_t>(device) - used) % kSpanAlignment;
      const size_t bytes = std::min(span.bytes - done, room - used);
      batch.spans.push_back({span.action, 0, device, batch.pinned + used, bytes});
      batch.parts.push_back(
          {&span, static_cast<int64_t>(done), static_cast<int64_t>(used), static_cast<int64_t>(bytes)});
      used += bytes;
      done += bytes;
    }
  }
  return batches;
}

// Empties a half of the pinned memory of one batch, and fills it with another.
void exchange(const Batch& finished, const Batch& coming, const std::function<void()>& meanwhile = {}) {
  const auto copy = [&](int64_t at, int64_t count) {
    finished.copy(MOECHECK_TO_HOST, at, count);
    coming.copy(MOECHECK_TO_DEVICE, at, count);
  };
  in_pieces(std::max(finished.end(MOECHECK_TO_HOST), coming.end(MOECHECK_TO_DEVICE)), copy, meanwhile);
}

}  // namespace

size_t staging_bytes_for(size_t copied_bytes) {
  return copied_bytes > kLargeStagingBytes ? kLargeStagingBytes : kUsualStagingBytes;
}

bool transfer_staged(const Spans& spans, std::span<std::byte> pinned,
                     const std::function<bool(std::span<const moecheck_span>)>& transfer) {
  const std::vector<Batch> batches = plan_batches(spans, pinned);
  const Batch none;
  bool as_expected = true;
  exchange(none, batches.front());
  for (size_t i = 0; i < batches.size(); ++i) {
    exchange(i > 0 ? batches[i - 1] : none, i + 1 < batches.size() ? batches[i + 1] : none,
             [&] { as_expected &= transfer(batches[i].spans); });
  }
  exchange(batches.back(), none);
  return as_expected;
}

}  // namespace moecheck
