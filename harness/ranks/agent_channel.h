// How the harness reaches the agents, which start each rank's worker where a launcher has put that rank.
//
// A message is a list of words, and each order gets one answer.
//
//   (on connecting)                       -> RANK, and "1" if the launcher shows it only one device
//   output                                brings the descriptor for the next worker's output
//   start ID COUNT WORD...                brings its socket; COUNT words are its command, the rest its
//                                         environment -> why it cannot start, if so
//   ending ID                             -> how it ended, if it has
//   probe ID SIGNAL                       sends it the signal, unless 0 -> "stopped", if it is
//   kill ID
//   exit CODE                             the agent exits so, once the harness closes the socket
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/backend/protocol/channel.h"

namespace moecheck {

using AgentWords = std::vector<std::string>;

// Once the other end is gone, or too slow, it stays closed.
class AgentChannel {
 public:
  AgentChannel() = default;
  explicit AgentChannel(Descriptor socket) : socket_(std::move(socket)) {}

  void send(const AgentWords& words, const Descriptor* file = nullptr);
  // With negative `seconds`, waits for ever.
  std::optional<AgentWords> receive(int seconds);
  Descriptor take_file() { return reader_.take_file(); }
  std::optional<AgentWords> ask(const AgentWords& order, const Descriptor* file = nullptr);
  bool is_open() const { return static_cast<bool>(socket_); }

 private:
  Descriptor socket_;
  MessageReader reader_;
};

// An address is a name among this host's abstract Unix sockets. Both ends talk only to their own user.
Descriptor listen_for_agents(const std::string& address);
// These give an empty descriptor if nobody was there.
Descriptor accept_agent(const Descriptor& listener, int milliseconds);
Descriptor connect_to_harness(const std::string& address);

}  // namespace moecheck
