#include "harness/backend/connection.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>

#include "harness/backend/backend_text.h"
#include "harness/backend/call_failed.h"
#include "harness/backend/rank_link.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr size_t kTailBytes = 2000;
constexpr int64_t kFloodMebibytes = 64;
constexpr double kExitSeconds = 20;
// A process's sockets close a little before it can be waited for, and much before if it holds a GPU.
constexpr double kDyingSeconds = 5;

class Deadline {
 public:
  explicit Deadline(double seconds) : seconds_(seconds) {}
  bool passed() const { return std::chrono::duration<double>(Clock::now() - start_).count() > seconds_; }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
  double seconds_;
};

Params safe_fields(const Params& fields) {
  Params result;
  for (const auto& [key, value] : fields.entries()) {
    const auto* text = std::get_if<std::string>(&value);
    const size_t limit = key == "message" ? 8192 : kLongestMessage;
    result.set(safe_text(key), text != nullptr ? safe_text(*text, limit) : value);
  }
  return result;
}

}  // namespace

Connection::Connection(const std::vector<std::string>& command, const BackendOptions& options)
    : echo_(options.echo_output), compile_limit_(options.timeouts.compile), rank_link_(options.rank_link) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw_errno("cannot create a socket");
  socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  // A request fits the socket's buffer, so sending blocks only on a worker that has stopped reading.
  const timeval patience{.tv_sec = 10};
  setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  Pipe output = create_pipe();
  fcntl(output.read_end.get(), F_SETFL, O_NONBLOCK);
  output_ = std::move(output.read_end);
  if (rank_link_ != nullptr) {
    rank_link_->start(command, options.environment, output.write_end, theirs);
  } else {
    process_.emplace(command, options.environment, output.write_end, theirs);
  }
}

Connection::~Connection() {
  if (rank_link_ != nullptr) rank_link_->disconnect();
}

Reply Connection::ask(const Request& request, const Descriptor* file, double timeout_seconds) {
  const int64_t id = ++last_id_;
  tail_.clear();
  printed_ = 0;
  // If this fails the worker is gone, and the wait below finds out how.
  send_message(socket_, encode(request, id), file);
  RequestClock clock(request.command, timeout_seconds, compile_limit_);
  spin_until_readable(socket_);
  try {
    while (true) {
      Reply reply = decode_reply(await_message(clock));
      if (reply.id != id) refuse("request {} was answered as {}", id, reply.id);
      reply.fields = safe_fields(reply.fields);
      if (reply.status != ReplyStatus::Compiling) return reply;
      clock.note_compiling(reply.fields.text("what", ""));
    }
  } catch (const InputError& error) {
    give_up(
        broken_worker(cause::BrokenWorker::Trouble::Protocol, safe_text(error.what(), 400), request.command));
  }
}

std::string Connection::await_message(RequestClock& clock) {
  const std::string& command = clock.command();
  while (true) {
    if (std::optional<std::string> message = reader_.take_message()) return *message;
    const bool readable = poll_socket(50);
    // A child of the worker may hold the socket open after the worker has died.
    if (readable ? !reader_.read_some(socket_) : ending().has_value()) {
      constexpr cause::ProcessEnding kStillRunning{cause::ProcessEnding::How::ClosedSocket};
      give_up(death(await_ending(kDyingSeconds).value_or(kStillRunning), command));
    }
    if (printed_ > kFloodMebibytes << 20) {
      give_up(broken_worker(cause::BrokenWorker::Trouble::Flood, fmt::format("over {} MiB", kFloodMebibytes),
                            command));
    }
    clock.show_progress();
    if (const std::optional<cause::Hang> hang = clock.overrun(); hang && !readable) {
      if (rank_link_ != nullptr) rank_link_->probe();
      give_up({.kind = FailureKind::Hang, .cause = *hang});
    }
    if (!readable && rank_link_ != nullptr) rank_link_->heed_others();
  }
}

void Connection::close() {
  socket_ = Descriptor();
  await_ending(kExitSeconds);
  read_output();
}

std::optional<cause::ProcessEnding> Connection::ending() const {
  return rank_link_ != nullptr ? rank_link_->ending() : process_->ending();
}

std::optional<cause::ProcessEnding> Connection::await_ending(double seconds) {
  socket_ = Descriptor();
  const Deadline deadline(seconds);
  while (!ending() && !deadline.passed()) poll_socket(1);
  return ending();
}

bool Connection::poll_socket(int milliseconds) {
  std::array<pollfd, 2> watched{{{socket_.get(), POLLIN, 0}, {output_.get(), POLLIN, 0}}};
  if (poll(watched.data(), watched.size(), milliseconds) <= 0) return false;
  if (watched[1].revents != 0) read_output();
  return watched[0].revents != 0;
}

// One read takes all that a pipe of the usual size holds.
void Connection::read_output() {
  if (!output_) return;
  std::array<char, 65536> bytes{};
  const ssize_t count = read(output_.get(), bytes.data(), bytes.size());
  if (count == 0) output_ = Descriptor();
  if (count <= 0) return;
  if (echo_) std::fwrite(bytes.data(), 1, count, stderr);
  printed_ += count;
  tail_.append(bytes.data(), count);
  if (tail_.size() > kTailBytes) tail_.erase(0, tail_.size() - kTailBytes);
}

std::string Connection::output_tail() const {
  const size_t last = tail_.find_last_not_of(" \r\n");
  if (last == std::string::npos) return "";
  return "\nits last output:\n" + safe_text(std::string_view(tail_).substr(0, last + 1));
}

void Connection::give_up(Failure failure) {
  read_output();
  failure.output += output_tail();
  throw CallFailed(std::move(failure));
}

}  // namespace moecheck
