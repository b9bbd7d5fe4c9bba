#include "harness/backend/worker/staging.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "reference/core/parallel.h"

namespace moecheck {
namespace {

std::vector<uint8_t> pattern(size_t bytes, size_t step) {
  std::vector<uint8_t> values(bytes);
  for (size_t i = 0; i < bytes; ++i) values[i] = static_cast<uint8_t>(i * step % 251);
  return values;
}

bool transfer_on_host(std::span<const moecheck_span> batch) {
  for (const moecheck_span& span : batch) {
    if (span.action == MOECHECK_TO_DEVICE) std::memcpy(span.device, span.host, span.bytes);
    if (span.action == MOECHECK_TO_HOST) std::memcpy(span.host, span.device, span.bytes);
  }
  return std::ranges::count(batch, MOECHECK_EXPECT, &moecheck_span::action) == 0;
}

// A half of the pinned memory is emptied of a download while it is filled with an upload.
TEST(Staging, CopiesBothWaysThroughMemoryThatIsReused) {
  set_thread_count(16);
  constexpr size_t kPart = 1'300'001;
  const std::vector<uint8_t> host = pattern(4 * kPart, 3);
  std::vector<uint8_t> device = pattern(4 * kPart, 7);
  std::vector<std::byte> pinned(size_t{2} << 20);
  for (const bool misses_a_guard : {false, true}) {
    std::vector<uint8_t> uploaded(host.size());
    std::vector<uint8_t> downloaded(host.size());
    Spans spans;
    if (misses_a_guard) spans.expect(device.data(), 0, 1);
    for (size_t at = 0; at < host.size(); at += kPart) {
      spans.download(&downloaded[at], &device[at], kPart);
      spans.upload(&uploaded[at], &host[at], kPart);
    }
    EXPECT_EQ(transfer_staged(spans, pinned, transfer_on_host), !misses_a_guard);
    EXPECT_TRUE(uploaded == host);
    EXPECT_TRUE(downloaded == device);
  }

  Spans spans;
  spans.upload(device.data(), host.data(), host.size());
  const auto fail = [](std::span<const moecheck_span>) -> bool { throw std::runtime_error("lost"); };
  EXPECT_THROW(transfer_staged(spans, pinned, fail), std::runtime_error);
  EXPECT_TRUE(transfer_staged(spans, pinned, transfer_on_host));
  EXPECT_TRUE(device == host);
}

}  // namespace
}  // namespace moecheck
