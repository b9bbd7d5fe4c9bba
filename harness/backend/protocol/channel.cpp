#include "harness/backend/protocol/channel.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>

#include "harness/backend/protocol/messages.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr size_t kPrefix = 4;
constexpr int kLeastCoresToSpin = 8;
constexpr std::chrono::microseconds kLongestSpin{1000};

// A msghdr over `bytes`, with room for one descriptor.
struct Packet {
  Packet(char* bytes, size_t size) : piece{bytes, size} {
    header.msg_iov = &piece;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec piece;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

void attach(Packet& packet, int file) {
  cmsghdr* control = CMSG_FIRSTHDR(&packet.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(int));
  std::memcpy(CMSG_DATA(control), &file, sizeof(int));
}

}  // namespace

bool send_message(const Descriptor& socket, std::string_view text, const Descriptor* file) {
  std::string bytes(kPrefix, '\0');
  for (size_t i = 0; i < kPrefix; ++i) bytes[i] = static_cast<char>(text.size() >> (8 * i));
  bytes += text;
  for (size_t sent = 0; sent < bytes.size();) {
    Packet packet(bytes.data() + sent, bytes.size() - sent);
    if (file != nullptr && sent == 0) {
      attach(packet, file->get());
    } else {
      packet.header.msg_controllen = 0;
    }
    const ssize_t count = sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    sent += count;
  }
  return true;
}

void spin_until_readable(const Descriptor& socket) {
  static const bool has_spare_cores = [] {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_COUNT(&cores) >= kLeastCoresToSpin;
  }();
  if (!has_spare_cores) return;
  const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
  pollfd watched{socket.get(), POLLIN, 0};
  while (poll(&watched, 1, 0) == 0 && std::chrono::steady_clock::now() < deadline) {
  }
}

bool MessageReader::read_some(const Descriptor& socket) {
  std::array<char, 16384> bytes{};
  Packet packet(bytes.data(), bytes.size());
  const ssize_t count = recvmsg(socket.get(), &packet.header, MSG_CMSG_CLOEXEC);
  if (count <= 0) return count < 0 && errno == EINTR;
  pending_.append(bytes.data(), count);
  const cmsghdr* control = CMSG_FIRSTHDR(&packet.header);
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= control->cmsg_len; at += sizeof(int)) {
      int file = -1;
      std::memcpy(&file, CMSG_DATA(control) + at, sizeof(int));
      file_ = Descriptor(file);
    }
  }
  return true;
}

std::optional<std::string> MessageReader::take_message() {
  if (pending_.size() < kPrefix) return std::nullopt;
  size_t length = 0;
  for (size_t i = 0; i < kPrefix; ++i) length |= size_t{static_cast<uint8_t>(pending_[i])} << (8 * i);
  if (length > kLongestMessage) refuse("a message claims to be {} bytes long", length);
  if (pending_.size() < kPrefix + length) return std::nullopt;
  std::string message = pending_.substr(kPrefix, length);
  pending_.erase(0, kPrefix + length);
  return message;
}

}  // namespace moecheck
