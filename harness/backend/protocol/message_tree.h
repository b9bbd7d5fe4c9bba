#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace moecheck {

// A value in a message. The values inside a list or an object follow it in the same array.
struct MessageNode {
  enum class Container : uint8_t { List, Object };

  std::variant<std::monostate, bool, int64_t, double, std::string_view, Container> value;
  std::string_view key;  // in an object
  size_t size = 1;       // in nodes, with all that it holds

  // These throw InputError if it holds something else.
  template <typename T>
  T as() const {
    if (const T* held = std::get_if<T>(&value)) return *held;
    refuse_type();
  }
  template <typename Visit>
  void for_each(Container container, Visit visit) const {
    if (as<Container>() != container) refuse_type();
    for (const MessageNode* inner = this + 1; inner < this + size; inner += inner->size) visit(*inner);
  }
  const MessageNode& operator[](std::string_view name) const;
  [[noreturn]] void refuse_type() const;
};

// A message's JSON, read with no allocation for each value: a result takes a hundred messages.
class MessageTree {
 public:
  // Throws InputError.
  explicit MessageTree(std::string_view text);
  ~MessageTree() = default;
  MessageTree(const MessageTree&) = delete;
  MessageTree& operator=(const MessageTree&) = delete;

  const MessageNode& operator[](std::string_view name) const { return nodes_.front()[name]; }

 private:
  std::string text_;  // into which the nodes point
  std::vector<MessageNode> nodes_;
};

}  // namespace moecheck
