// A device made of host memory, with what graph faults need: a caching allocator, and graphs that keep the
// addresses that they were captured with.
#pragma once

#include <moecheck/backend.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace moecheck::faulty {

class FakeDevice {
 public:
  using Work = std::function<void()>;

  // The services, for an instance that is a FakeDevice.
  static const moecheck_device services;

  // As PyTorch does, it gives out the smallest free block that fits, with whatever that holds.
  std::byte* allocate(size_t bytes);
  void deallocate(std::byte* memory);

  // One allocation that only grows. Growing frees the old one, whoever still points to it.
  std::span<std::byte> cached_workspace(size_t bytes);

  // Runs it now, or records it during a capture. On a default stream that has work, it waits until that is
  // waited for.
  void launch(const Work& work, bool on_default_stream = false);
  uint64_t count_launch() { return launches_++; }

 private:
  using Graph = std::vector<Work>;
  using Segment = std::unique_ptr<std::byte, void (*)(void*)>;
  struct Block {
    size_t bytes;
    const std::byte* segment;
    bool used;
  };

  void drain_default_stream();
  void add_segment(size_t bytes);
  void merge_with_next(std::map<std::byte*, Block>::iterator block);
  static moecheck_status serve(void* instance, const std::function<void(FakeDevice&)>& body);

  std::map<const std::byte*, Segment> segments_;
  std::map<std::byte*, Block> blocks_;
  std::span<std::byte> workspace_;
  std::unique_ptr<Graph> capturing_;
  std::optional<Graph> default_stream_;  // present while it has work
  uint64_t launches_ = 0;
  std::string error_;
};

}  // namespace moecheck::faulty
