// Owners of descriptors and mappings. Everything here throws std::system_error when a system call fails.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>

#include "cases/files/descriptor.h"

namespace moecheck {

bool is_lack_of_memory(const std::exception& error);
[[noreturn]] void throw_errno(const char* what);

// An anonymous file in memory that nobody can resize. It takes no room in /dev/shm.
Descriptor create_memory_file(int64_t bytes);
// After this no process can change it.
void seal(const Descriptor& file);

void write_at(const Descriptor& file, int64_t offset, std::span<const std::byte> bytes);

// A whole file in this process's address space.
class Mapping {
 public:
  enum class Access : uint8_t { Read, CopyOnWrite, Shared };

  Mapping(const Descriptor& file, Access access);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* at(int64_t offset) const { return data_ + offset; }
  bool is_of(const Descriptor& file) const;

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  uint64_t inode_ = 0;
};

}  // namespace moecheck
