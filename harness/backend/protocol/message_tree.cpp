#include "harness/backend/protocol/message_tree.h"

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

#include <utility>

#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr size_t kDeepestMessage = 8;

// Receives the events of RapidJSON's reader, which gives its members their names. RapidJSON 1.1's own tree
// does not compile with newer compilers.
// NOLINTBEGIN(readability-identifier-naming,bugprone-derived-method-shadowing-base-method)
class NodeBuilder : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, NodeBuilder> {
 public:
  explicit NodeBuilder(std::vector<MessageNode>& nodes) : nodes_(&nodes) {}

  bool Null() { return add(std::monostate()); }
  bool Bool(bool value) { return add(value); }
  bool Int(int value) { return Int64(value); }
  bool Uint(unsigned value) { return Int64(value); }
  bool Int64(int64_t value) { return add(value); }
  bool Uint64(uint64_t value) { return std::in_range<int64_t>(value) && Int64(static_cast<int64_t>(value)); }
  bool Double(double value) { return add(value); }
  bool String(const char* text, size_t size, bool /*copy*/) { return add(std::string_view(text, size)); }
  bool StartArray() { return open(MessageNode::Container::List); }
  bool StartObject() { return open(MessageNode::Container::Object); }
  bool EndArray(size_t /*size*/) { return close(); }
  bool EndObject(size_t /*size*/) { return close(); }

  bool Key(const char* text, size_t size, bool /*copy*/) {
    key_ = {text, size};
    return true;
  }

 private:
  bool add(decltype(MessageNode::value) value) {
    nodes_->push_back({value, std::exchange(key_, {})});
    return true;
  }

  bool open(MessageNode::Container container) {
    open_.push_back(nodes_->size());
    return add(container) && open_.size() <= kDeepestMessage;
  }

  bool close() {
    (*nodes_)[open_.back()].size = nodes_->size() - open_.back();
    open_.pop_back();
    return true;
  }

  std::vector<MessageNode>* nodes_;
  std::vector<size_t> open_;
  std::string_view key_;
};
// NOLINTEND(readability-identifier-naming,bugprone-derived-method-shadowing-base-method)

}  // namespace

const MessageNode& MessageNode::operator[](std::string_view name) const {
  const MessageNode* found = nullptr;
  for_each(Container::Object,
           [&](const MessageNode& member) { found = member.key == name ? &member : found; });
  if (found == nullptr) refuse("a message lacks '{}'", name);
  return *found;
}

void MessageNode::refuse_type() const { refuse("'{}' has the wrong type in a message", printable(key, 40)); }

MessageTree::MessageTree(std::string_view text) : text_(text) {
  using namespace rapidjson;
  // The reader would take it for the end of the text.
  if (text.find('\0') != std::string_view::npos) refuse("a message holds a zero byte");
  constexpr size_t kBytesOfANode = 8;
  nodes_.reserve(text.size() / kBytesOfANode);
  InsituStringStream stream(text_.data());
  NodeBuilder builder(nodes_);
  const ParseResult result =
      Reader().Parse<kParseInsituFlag | kParseFullPrecisionFlag | kParseValidateEncodingFlag>(stream,
                                                                                              builder);
  if (result.IsError()) refuse("a message is not valid JSON: {}", GetParseError_En(result.Code()));
}

}  // namespace moecheck
