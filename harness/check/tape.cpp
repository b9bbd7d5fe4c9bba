#include "harness/check/tape.h"

#include <stdexcept>
#include <utility>

namespace moecheck {
namespace {

[[noreturn]] void refuse_on_tape() {
  throw std::logic_error("a tape holds only the calls of an examination");
}

}  // namespace

void Tape::rewind(Backend* live) {
  if (!description_) description_ = live_->description();
  live_ = live;
  next_ = 0;
  has_strayed_ = false;
}

const BackendDescription& Tape::description() const {
  return description_ ? *description_ : live_->description();
}

Tape::Question Tape::question(Member member, const Case& test, const std::string& tactic,
                              const RunOptions& options) {
  return {member, test.problem.op, test.weights_id, test.problem.inputs, tactic, options};
}

template <typename Ask>
auto Tape::answer(Question asked, Ask ask) -> decltype(ask()) {
  using Answer = decltype(ask());
  if (!description_) return std::get<Answer>(entries_.emplace_back(Entry{std::move(asked), ask()}).answer);
  has_strayed_ = has_strayed_ || next_ == entries_.size() || entries_[next_].question != asked;
  if (!has_strayed_) return std::get<Answer>(entries_[next_++].answer);
  if (live_ != nullptr) return ask();
  Answer none;
  none.setback = Skipped{"the call was not made"};
  return none;
}

Acceptance Tape::accept(const Case& test, const std::string& tactic) {
  return answer(question(Member::Accept, test, tactic),
                [&] { return early_ ? *std::exchange(early_, std::nullopt) : live_->accept(test, tactic); });
}

const Acceptance& Tape::accept_early(const Case& test, const std::string& tactic) {
  return early_.emplace(live_->accept(test, tactic));
}

RunResult Tape::run(const Case& test, const std::string& tactic, const RunOptions& options) {
  return answer(question(Member::Run, test, tactic, options),
                [&] { return live_->run(test, tactic, options); });
}

Repeats Tape::repeat(const Case& test, const std::string& tactic, const Tensor& expected_out, int64_t calls) {
  Question asked = question(Member::Repeat, test, tactic);
  asked.calls = calls;
  return answer(std::move(asked), [&] { return live_->repeat(test, tactic, expected_out, calls); });
}

Completion Tape::capture(const Case& test, const std::string& tactic, const RunOptions& options) {
  return answer(question(Member::Capture, test, tactic, options),
                [&] { return live_->capture(test, tactic, options); });
}

RunResult Tape::replay(const Case& test) {
  return answer(question(Member::Replay, test), [&] { return live_->replay(test); });
}

Completion Tape::release_graph() {
  return answer({Member::ReleaseGraph}, [&] { return live_->release_graph(); });
}

Timing Tape::time(const Case& /*test*/, const std::string& /*tactic*/, const TimingOptions& /*options*/) {
  refuse_on_tape();
}

Ceilings Tape::ceilings() { refuse_on_tape(); }
void Tape::restart() { refuse_on_tape(); }
std::map<std::string, std::string> Tape::loaded_code() { refuse_on_tape(); }

}  // namespace moecheck
