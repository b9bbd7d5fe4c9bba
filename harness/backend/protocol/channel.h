// Length-prefixed messages on a Unix stream socket.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "harness/backend/protocol/files.h"

namespace moecheck {

// False if the other end is gone.
bool send_message(const Descriptor& socket, std::string_view text, const Descriptor* file = nullptr);

// Polls for up to a millisecond, on a machine with cores to spare. Most answers come sooner than a core wakes
// up.
void spin_until_readable(const Descriptor& socket);

// Gathers a message as its pieces arrive.
class MessageReader {
 public:
  // One read, which blocks unless the socket is readable. False at the end of the stream.
  bool read_some(const Descriptor& socket);
  // The next whole message, if there is one. Throws InputError on an impossible length.
  std::optional<std::string> take_message();
  Descriptor take_file() { return std::move(file_); }

 private:
  std::string pending_;
  Descriptor file_;
};

}  // namespace moecheck
