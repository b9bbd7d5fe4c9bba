// A backend's answers to one examination, kept so that they can be judged later, while the backend goes on.
#pragma once

#include <variant>

#include "harness/backend/backend.h"

namespace moecheck {

// It stands in for its backend. While it records, it passes each request on. Once rewound, it gives the same
// answers to the same requests in the same order, and has strayed when it meets any other.
class Tape final : public Backend {
 public:
  explicit Tape(Backend& live) : live_(&live) {}

  // Asks now, and keeps the answer for the first accept(), which must be for this case and tactic.
  const Acceptance& accept_early(const Case& test, const std::string& tactic);
  // After a stray, requests go to `live`, or are skipped if that is null.
  void rewind(Backend* live);
  bool has_strayed() const { return has_strayed_; }

  const BackendDescription& description() const override;
  Acceptance accept(const Case& test, const std::string& tactic) override;
  RunResult run(const Case& test, const std::string& tactic, const RunOptions& options) override;
  Repeats repeat(const Case& test, const std::string& tactic, const Tensor& expected_out,
                 int64_t calls) override;
  Completion capture(const Case& test, const std::string& tactic, const RunOptions& options) override;
  RunResult replay(const Case& test) override;
  Completion release_graph() override;

  // An examination needs none of these, so they throw std::logic_error.
  Timing time(const Case& test, const std::string& tactic, const TimingOptions& options) override;
  Ceilings ceilings() override;
  void restart() override;
  std::map<std::string, std::string> loaded_code() override;

 private:
  enum class Member : uint8_t { Accept, Run, Repeat, Capture, Replay, ReleaseGraph };
  struct Question {
    Member member;
    OpSpec op;
    std::string weights_id;
    TensorMap inputs;
    std::string tactic;
    RunOptions options;
    int64_t calls = 0;

    bool operator==(const Question&) const = default;
  };
  struct Entry {
    Question question;
    std::variant<Acceptance, RunResult, Repeats, Completion> answer;
  };

  static Question question(Member member, const Case& test, const std::string& tactic = "",
                           const RunOptions& options = {});
  template <typename Ask>
  auto answer(Question asked, Ask ask) -> decltype(ask());

  Backend* live_;
  std::optional<BackendDescription> description_;  // as it was at the end; none while it records
  std::optional<Acceptance> early_;
  std::vector<Entry> entries_;
  size_t next_ = 0;
  bool has_strayed_ = false;
};

}  // namespace moecheck
