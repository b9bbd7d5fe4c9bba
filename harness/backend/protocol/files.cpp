#include "harness/backend/protocol/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace moecheck {
namespace {

constexpr size_t kLargestPopulated = size_t{16} << 20;

struct stat status_of(const Descriptor& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw_errno("cannot map shared memory");
  return status;
}

}  // namespace

bool is_lack_of_memory(const std::exception& error) {
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         (system != nullptr && system->code() == std::errc::not_enough_memory);
}

void throw_errno(const char* what) { throw std::system_error(errno, std::generic_category(), what); }

Descriptor create_memory_file(int64_t bytes) {
  Descriptor file(memfd_create("moecheck", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // An empty file cannot be mapped.
  if (!file || ftruncate(file.get(), std::max<int64_t>(bytes, 1)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    throw_errno("cannot create shared memory");
  }
  return file;
}

void seal(const Descriptor& file) {
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SEAL) != 0)
    throw_errno("cannot seal shared memory");
}

void write_at(const Descriptor& file, int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file.get(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count == 0) errno = EIO;
    if (count <= 0) throw_errno("cannot access shared memory");
    bytes = bytes.subspan(count);
    offset += count;
  }
}

Mapping::Mapping(const Descriptor& file, Access access) {
  const struct stat status = status_of(file);
  size_ = status.st_size;
  inode_ = status.st_ino;
  // A call's file is used whole, and one fault for each page would cost more than the copies. But a large
  // one's are taken by several threads.
  const int populate = size_ <= kLargestPopulated ? MAP_POPULATE : 0;
  const int flags = access == Access::Shared ? MAP_SHARED | populate : MAP_PRIVATE | MAP_NORESERVE;
  void* address =
      mmap(nullptr, size_, access == Access::Read ? PROT_READ : PROT_READ | PROT_WRITE, flags, file.get(), 0);
  if (address == MAP_FAILED) throw_errno("cannot map shared memory");
  data_ = static_cast<std::byte*>(address);
}

bool Mapping::is_of(const Descriptor& file) const { return status_of(file).st_ino == inode_; }

Mapping::~Mapping() { munmap(data_, size_); }

}  // namespace moecheck
