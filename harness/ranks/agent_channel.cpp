#include "harness/ranks/agent_channel.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstring>

#include "reference/core/error.h"

namespace moecheck {
namespace {

// Longer than an agent waits for a worker that it has killed.
constexpr int kAnswerSeconds = 90;

class AbstractAddress {
 public:
  explicit AbstractAddress(const std::string& address) {
    const std::string name =
        fmt::format("moecheck/{}/{}", geteuid(), address).substr(0, sizeof(local_.sun_path) - 1);
    std::memcpy(local_.sun_path + 1, name.data(), name.size());
    size_ = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&local_); }
  socklen_t size() const { return size_; }

 private:
  sockaddr_un local_{.sun_family = AF_UNIX};
  socklen_t size_;
};

Descriptor unix_socket() {
  Descriptor made(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!made) throw_errno("cannot create a socket");
  return made;
}

Descriptor if_own_user(Descriptor socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  const bool known = socket && getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  return known && peer.uid == geteuid() ? std::move(socket) : Descriptor();
}

bool becomes_readable(const Descriptor& file, int milliseconds) {
  pollfd watched{file.get(), POLLIN, 0};
  int ready = 0;
  while ((ready = poll(&watched, 1, milliseconds)) < 0 && errno == EINTR) {
  }
  return ready > 0;
}

}  // namespace

void AgentChannel::send(const AgentWords& words, const Descriptor* file) {
  std::string text;
  for (const std::string& word : words) text.append(word).push_back('\0');
  if (socket_ && !send_message(socket_, text, file)) socket_ = Descriptor();
}

std::optional<AgentWords> AgentChannel::receive(int seconds) {
  while (socket_) {
    if (const std::optional<std::string> text = reader_.take_message()) {
      AgentWords words;
      for (size_t at = 0; at < text->size(); at += words.back().size() + 1)
        words.emplace_back(text->c_str() + at);
      return words;
    }
    if (!becomes_readable(socket_, seconds * 1000) || !reader_.read_some(socket_)) socket_ = Descriptor();
  }
  return std::nullopt;
}

std::optional<AgentWords> AgentChannel::ask(const AgentWords& order, const Descriptor* file) {
  send(order, file);
  return receive(kAnswerSeconds);
}

Descriptor listen_for_agents(const std::string& address) {
  Descriptor listener = unix_socket();
  const AbstractAddress local(address);
  if (bind(listener.get(), local.get(), local.size()) != 0 || listen(listener.get(), SOMAXCONN) != 0)
    refuse("cannot wait for the ranks of {}: {}", address, std::strerror(errno));
  return listener;
}

Descriptor accept_agent(const Descriptor& listener, int milliseconds) {
  if (!becomes_readable(listener, milliseconds)) return {};
  return if_own_user(Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)));
}

Descriptor connect_to_harness(const std::string& address) {
  Descriptor socket = unix_socket();
  const AbstractAddress local(address);
  return connect(socket.get(), local.get(), local.size()) == 0 ? if_own_user(std::move(socket))
                                                               : Descriptor();
}

}  // namespace moecheck
