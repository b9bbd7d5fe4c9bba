#include "reports/failure.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <tuple>

namespace moecheck {

Failure quoting(FailureKind kind, const std::string& text) {
  const size_t line_end = std::min(text.find('\n'), text.size());
  return {.kind = kind, .error = text.substr(0, line_end), .output = text.substr(line_end)};
}

Failure broken_worker(cause::BrokenWorker::Trouble trouble, const std::string& text, std::string request) {
  Failure failure = quoting(FailureKind::BrokenWorker, text);
  failure.cause = cause::BrokenWorker{trouble, std::move(request)};
  return failure;
}

Failure death(cause::ProcessEnding ending, std::string request) {
  Failure failure{.kind = FailureKind::Died, .cause = cause::Death{ending, std::move(request)}};
  if (ending.how == cause::ProcessEnding::How::Exited) failure.error = fmt::format("code {}", ending.number);
  if (ending.how == cause::ProcessEnding::How::Killed) {
    const char* name = sigabbrev_np(ending.number);
    failure.error = name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", ending.number);
  }
  return failure;
}

Failure damage(std::vector<cause::DamagedBuffer> buffers) {
  using Buffer = cause::DamagedBuffer;
  const Buffer first = buffers.at(0);
  const bool is_read_only = first.role == Buffer::Role::Input || first.role == Buffer::Role::Weight;
  return {.kind = is_read_only && first.side == Buffer::Side::Inside ? FailureKind::ChangedInput
                                                                     : FailureKind::StrayWrite,
          .cause = std::move(buffers),
          .tensor = first.role == Buffer::Role::Allocation ? "allocation" : first.name};
}

std::string without_addresses(const std::string& error) {
  constexpr size_t kFewestDigits = 4;  // fewer are more likely an error code
  std::string result;
  size_t done = 0;
  for (size_t at = error.find("0x"); at != std::string::npos; at = error.find("0x", at + 2)) {
    const size_t end = std::min(error.find_first_not_of("0123456789abcdefABCDEF", at + 2), error.size());
    if (at < done || end - at - 2 < kFewestDigits) continue;
    result += error.substr(done, at - done) + "*";
    done = end;
  }
  return result + error.substr(done);
}

bool is_same_kind(const Failure& a, const Failure& b) {
  const auto identity = [](const Failure& failure) {
    return std::tuple(failure.kind, failure.verdict, failure.property, failure.stage, failure.tensor,
                      without_addresses(failure.error));
  };
  return identity(a) == identity(b);
}

}  // namespace moecheck
