#include "harness/backend/frame_file.h"

#include <algorithm>
#include <bit>

#include "harness/backend/available_memory.h"

namespace moecheck {
namespace {

constexpr int64_t kLeastCapacity = int64_t{1} << 20;
constexpr int64_t kCapacityAlwaysKept = int64_t{16} << 20;
// A larger file is kept only with room for so many more, and only while calls need a good part of it.
constexpr int64_t kRoomForAKeptFile = 32;
constexpr int kMostCallsTooSmall = 64;

}  // namespace

FrameFile::FrameFile(int64_t bytes, bool kept)
    : capacity(bytes),
      is_kept(kept),
      descriptor(create_memory_file(bytes)),
      mapping(descriptor, Mapping::Access::Shared) {}

std::shared_ptr<const FrameFile> FrameFiles::get(int64_t bytes) {
  if (kept_ && bytes <= kept_->capacity) {
    const bool is_too_small = kept_->capacity > std::max(8 * bytes, kCapacityAlwaysKept);
    calls_too_small_ = is_too_small ? calls_too_small_ + 1 : 0;
    if (calls_too_small_ <= kMostCallsTooSmall) return kept_;
  }
  drop();
  calls_too_small_ = 0;
  if (bytes <= kCapacityAlwaysKept) {
    const auto capacity = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kLeastCapacity)));
    return kept_ = std::make_shared<FrameFile>(capacity, true);
  }
  auto file = std::make_shared<FrameFile>(bytes, bytes <= available_memory() / kRoomForAKeptFile);
  if (file->is_kept) kept_ = file;
  return file;
}

}  // namespace moecheck
