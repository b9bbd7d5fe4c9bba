#pragma once

#include <optional>

#include "harness/backend/backend.h"
#include "harness/backend/process_group.h"
#include "harness/backend/protocol/channel.h"
#include "harness/backend/protocol/messages.h"
#include "harness/backend/request_clock.h"

namespace moecheck {

// One worker process, none of whose behaviour is trusted.
class Connection {
 public:
  Connection(const std::vector<std::string>& command, const BackendOptions& options);
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // Throws CallFailed if the worker dies, hangs, floods its output or talks nonsense, after which it is of
  // no more use. The reply's text is printable.
  Reply ask(const Request& request, const Descriptor* file, double timeout_seconds);

  // Asks the worker to exit, and gives it time to.
  void close();

  // The end of what it printed during the last request, as a paragraph to append to a message.
  std::string output_tail() const;

 private:
  std::string await_message(RequestClock& clock);
  std::optional<cause::ProcessEnding> ending() const;
  std::optional<cause::ProcessEnding> await_ending(double seconds);
  // Waits a moment for the socket to be readable, and reads what the worker prints meanwhile.
  bool poll_socket(int milliseconds);
  void read_output();
  [[noreturn]] void give_up(Failure failure);

  bool echo_;
  double compile_limit_;
  Descriptor socket_;
  Descriptor output_;
  std::optional<ProcessGroup> process_;
  RankLink* rank_link_;  // in its place, for a rank
  MessageReader reader_;
  int64_t last_id_ = 0;
  std::string tail_;
  int64_t printed_ = 0;
};

}  // namespace moecheck
