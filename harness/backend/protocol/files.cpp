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

// `transfer` is pread or pwrite, either of which may stop short.
template <typename Byte, typename Transfer>
void transfer_all(Transfer transfer, const Descriptor& file, int64_t offset, std::span<Byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = transfer(file.get(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count == 0) errno = EIO;
    if (count <= 0) throw_errno("cannot access shared memory");
    bytes = bytes.subspan(count);
    offset += count;
  }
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
  transfer_all(pwrite, file, offset, bytes);
}

void read_at(const Descriptor& file, int64_t offset, std::span<std::byte> bytes) {
  transfer_all(pread, file, offset, bytes);
}

Mapping::Mapping(const Descriptor& file, Access access) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw_errno("cannot map shared memory");
  size_ = status.st_size;
  // A call's file is used whole, and one fault for each page would cost more than the copies.
  const int flags = access == Access::Shared ? MAP_SHARED | MAP_POPULATE : MAP_PRIVATE | MAP_NORESERVE;
  void* address =
      mmap(nullptr, size_, access == Access::Read ? PROT_READ : PROT_READ | PROT_WRITE, flags, file.get(), 0);
  if (address == MAP_FAILED) throw_errno("cannot map shared memory");
  data_ = static_cast<std::byte*>(address);
}

Mapping::~Mapping() { munmap(data_, size_); }

}  // namespace moecheck
