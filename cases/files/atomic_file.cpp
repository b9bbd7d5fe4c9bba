#include "cases/files/atomic_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <system_error>

#include "cases/files/about_file.h"
#include "cases/files/descriptor.h"
#include "reference/core/file_error.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_errno(const fs::path& path, std::string_view action) {
  const std::string cause = std::generic_category().message(errno);
  refuse_file(path.native(), "cannot {} it: {}", action, cause);
}

Descriptor open_file(const fs::path& path, int flags) {
  return Descriptor(::open(path.c_str(), flags | O_CLOEXEC, 0666));
}

struct stat readable_status(const Descriptor& file, const fs::path& path) {
  if (file.get() < 0) {
    const int cause = errno;
    std::error_code error;
    const fs::path target = fs::read_symlink(path, error);
    if (cause == ENOENT && !error) {
      refuse_file(path.native(), "it links to {}, which is missing; download it again", target.native());
    }
    errno = cause;
    refuse_errno(path, "open");
  }
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) refuse_errno(path, "read");
  if (S_ISDIR(status.st_mode)) refuse_file(path.native(), "it is a folder, and a file is needed");
  return status;
}

void refuse_lfs_pointer(const fs::path& path, std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs")) {
    refuse_file(path.native(),
                "it is a Git LFS pointer, not the file itself; run 'git lfs pull' in its repository");
  }
}

bool write_all(const Descriptor& file, std::span<const std::string_view> pieces) {
  if (file.get() < 0) return false;
  for (std::string_view rest : pieces) {
    while (!rest.empty()) {
      const ssize_t written = ::write(file.get(), rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) rest.remove_prefix(written);
    }
  }
  return true;
}

}  // namespace

void write_file_atomically(const fs::path& path, std::string_view bytes) {
  write_file_atomically(path, std::span(&bytes, 1));
}

void write_file_atomically(const fs::path& path, std::span<const std::string_view> pieces) {
  std::error_code error;
  if (fs::is_other(path, error)) {  // a pipe or a device takes the bytes, and must stay what it is
    const Descriptor stream = open_file(path, O_WRONLY);
    if (!write_all(stream, pieces)) refuse_errno(path, "write");
    return;
  }
  fs::path target = fs::canonical(path, error);  // a symbolic link stays one
  if (error) target = path;
  static std::atomic<uint64_t> counter{0};
  const fs::path temporary = target.parent_path() / fmt::format(".moecheck-{}-{}.tmp", ::getpid(), counter++);
  ::unlink(temporary.c_str());  // left by a killed process that had this id
  const Descriptor file = open_file(temporary, O_WRONLY | O_CREAT | O_EXCL);
  if (write_all(file, pieces) && ::fsync(file.get()) == 0 &&
      ::rename(temporary.c_str(), target.c_str()) == 0) {
    return;
  }
  const int cause = errno;
  ::unlink(temporary.c_str());
  errno = cause;
  refuse_errno(path, "write");
}

std::string read_text_file(const fs::path& path, size_t most_bytes) {
  const Descriptor file = open_file(path, O_RDONLY);
  const auto check_size = [&](size_t size) {
    if (size > most_bytes) {
      refuse_file(path.native(), "it is larger than the limit for text, {} bytes", most_bytes);
    }
  };
  check_size(readable_status(file, path).st_size);
  std::string bytes;
  std::array<char, 1 << 16> buffer{};
  while (const ssize_t count = ::read(file.get(), buffer.data(), buffer.size())) {
    if (count < 0 && errno != EINTR) refuse_errno(path, "read");
    if (count > 0) bytes.append(buffer.data(), count);
    check_size(bytes.size());  // a pipe states no size
  }
  refuse_lfs_pointer(path, bytes);
  return bytes;
}

Tensor map_file(const fs::path& path) {
  const Descriptor file = open_file(path, O_RDONLY | O_NONBLOCK);
  const struct stat status = readable_status(file, path);
  if (!S_ISREG(status.st_mode))
    refuse_file(path.native(), "it is a pipe or a device; save it as a file first");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return Tensor(DType::U8, {0});
  void* data = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) refuse_errno(path, "map");
  const std::shared_ptr<void> mapping(data, [size](void* memory) { ::munmap(memory, size); });
  refuse_lfs_pointer(path, {static_cast<const char*>(data), size});
  return Tensor::view(DType::U8, {status.st_size}, data, mapping);
}

}  // namespace moecheck
