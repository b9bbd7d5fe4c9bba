#include "reports/failure_text.h"

#include <fmt/format.h>

#include <csignal>
#include <cstring>

#include "reports/place_text.h"
#include "reports/text.h"

namespace moecheck {
namespace {

std::string occasion_text(const Occasion& occasion) {
  constexpr auto kTexts = name_list(
      "", "when asked for its stages", "while it was timed",
      "in a call past it, which must be refused or be right", "with only as many tokens as that",
      "in a second call, with other bytes in its outputs and workspace",
      "in rows outside the sample that hold NaN or infinity",
      "in rows outside the sample, which then gave other results", "with the tokens in reverse order",
      "in a batch of {0}", "after a larger call", "while it was captured", "in a graph's replay",
      "in a graph's replay on other inputs", "in a graph's replay after a larger call outside it",
      "in a graph's replay after its weights were rewritten", "while the graph was destroyed",
      "with the experts in reverse order", "after a call with other weights of the same shapes",
      "with NaN in x for every third token, from token 1",
      "on the last token alone, with NaN in the experts that it does not use", "on rank {1} of {0}",
      "on the whole layer", "on a stream other than the default one",
      "after its weights were rewritten in place", "in one of many equal calls");
  static_assert(kTexts.size() == stored_names(CallKind{}).size());
  return fmt::format(fmt::runtime(kTexts.at(static_cast<size_t>(occasion.call))), with_commas(occasion.count),
                     occasion.shard);
}

std::string activity(const std::string& request) {
  if (request == "compile") return "while compiling, for which --compile-timeout sets the limit";
  return request == "describe" ? "while loading" : "in " + request;
}

// A profile that is slightly off fails as surely as a kernel that is, but is mended elsewhere.
std::string wrong_bits_text(const cause::FailedTest& failed) {
  using Other = cause::FailedTest::OtherArithmetic;
  if (failed.verdict == Verdict::Lattice) return "every correct kernel gives the expected bits on this data";
  std::string text =
      "the bits are not those of " +
      (failed.profile.empty() ? "the declared profile" : "the profile '" + failed.profile + "'");
  if (failed.other_arithmetic == Other::Unknown) return text;
  if (failed.other_arithmetic == Other::DoesNotFit)
    return text + ", and no other legal arithmetic gives them";
  return fmt::format(
      "{}, but the result is within the bound of legal arithmetic{}. The profile may be wrong rather than "
      "the "
      "kernel: 'moecheck identify' looks for one that fits",
      text, failed.other_bound_width ? fmt::format(" ({:.1f}%)", 100 * *failed.other_bound_width) : "");
}

std::string test_text(const cause::FailedTest& failed, double times_bound) {
  using Test = cause::FailedTest::Test;
  switch (failed.test) {
    case Test::Elements:
      return fmt::format("outputs are off by up to {:.3g} times their bound", times_bound);
    case Test::Finite:
      return "outputs are not finite, or not 0 where there is no route";
    case Test::RowRms:
      return fmt::format("the RMS error of token {} is {:.3g} times its bound", failed.token.value_or(0),
                         times_bound);
    case Test::Gain:
      return fmt::format("the gain of {}{} is {:.4f}, not 1 +- {:.4f}",
                         failed.expert ? fmt::format("expert {}", *failed.expert) : "the output",
                         failed.token ? fmt::format(" for token {}", *failed.token) : "", failed.gain,
                         failed.gain_limit);
    case Test::Interval:
      return "elements lie outside what legal arithmetic can give";
    case Test::Values:
      return "outputs are none of the few values that legal arithmetic gives on this data";
    case Test::Layout:
      return "bytes are out of place";
    case Test::Quantizer:
      return fmt::format("no legal quantizer fits, and {} comes nearest", failed.nearest_quantizer);
    case Test::Sorting:
      return "the routes do not each stand once in a block of their expert";
    case Test::Bits:
      break;
  }
  return wrong_bits_text(failed);
}

std::string routing_text(const cause::WrongRouting& wrong) {
  using Flaw = cause::WrongRouting::Flaw;
  if (wrong.flaw == Flaw::Logit)
    return fmt::format("expert {}'s logit is {}, not {}", wrong.expert, wrong.value,
                       static_cast<float>(wrong.low));
  if (wrong.flaw == Flaw::Weight) {
    return fmt::format("expert {}'s weight is {}, but legal ones run from {:.8g} to {:.8g}", wrong.expert,
                       wrong.value, wrong.low, wrong.high);
  }
  if (wrong.flaw == Flaw::Padding) return "it is padding, so its ids must be -1";
  if (wrong.flaw == Flaw::SharedSlots) return "its shared slots hold the wrong ids";
  const auto list_text = [](const std::vector<int64_t>& ids) {
    return ids.empty() ? "none" : fmt::format("{}", fmt::join(ids, ", "));
  };
  std::string why = "no near-tie explains it";
  if (wrong.flaw == Flaw::Hashed) why = "tid2eid fixes them";
  if (wrong.flaw == Flaw::OutOfRange) why = fmt::format("ids must be from 0 to {}", wrong.expert);
  if (wrong.flaw == Flaw::Repeated) why = "ids must be distinct";
  return fmt::format("it has experts {} in place of {}; {}", list_text(wrong.chosen),
                     list_text(wrong.missing), why);
}

std::string damage_text(const cause::DamagedBuffer& damaged) {
  using Role = cause::DamagedBuffer::Role;
  using Side = cause::DamagedBuffer::Side;
  if (damaged.role == Role::FreedMemory)
    return "the graph wrote to memory that was freed after its capture and allocated again";
  constexpr auto kBuffers = name_list("input '{0}' {1}", "weight '{0}' {1}", "output '{0}' {1}",
                                      "the workspace", "its own allocation {0}, into the guard");
  const std::string buffer =
      fmt::format(fmt::runtime(kBuffers.at(static_cast<size_t>(damaged.role))), damaged.name, damaged.type);
  switch (damaged.side) {
    case Side::Before:
      return fmt::format("wrote before the start of {}: first at byte offset {}", buffer, damaged.offset);
    case Side::Past:
      return fmt::format("wrote past the end of {}: first at byte offset +{} from its end", buffer,
                         damaged.offset);
    case Side::RowPadding:
      return fmt::format("wrote to the padding after row {} of {}", damaged.offset, buffer);
    case Side::Inside:
      break;
  }
  return fmt::format("changed {}: first at element {}", buffer, index_text(damaged.index));
}

// The sentence for each cause.
struct CauseText {
  const Failure& failure;

  std::string operator()(std::monostate /*none*/) const {
    if (failure.kind == FailureKind::MalformedOutput && !failure.tensor.empty())
      return fmt::format("the backend gave no output '{}' of the right shape", failure.tensor);
    if (failure.kind != FailureKind::ChangedBits) return failure.error;
    if (failure.tensor.empty()) return "its bits changed, though it claims to be deterministic";
    return failure.tensor + " has other bits than in the first call";
  }

  std::string operator()(const cause::FailedTest& failed) const {
    std::string text = test_text(failed, failure.size.times_bound.value_or(0));
    if (failed.test != cause::FailedTest::Test::Quantizer && !failed.nearest_quantizer.empty())
      text += ", with the nearest quantizer, " + failed.nearest_quantizer;
    if (failed.verdict == failure.verdict) return text;
    return fmt::format("the {} verdict fails: {}", name_of(failed.verdict), text);
  }

  std::string operator()(const cause::WrongRouting& wrong) const {
    return fmt::format("token {}: {}{}", wrong.token, routing_text(wrong),
                       wrong.fits_bf16_bias ? ". All fit a bias rounded to bf16; if that is meant, declare "
                                              "bias_dtype bf16 in the profile"
                                            : "");
  }

  std::string operator()(const cause::MixedQuantizers& mixed) const {
    if (mixed.here.empty()) return "no one quantizer fits the rows of all its ranks";
    return fmt::format(
        "no one quantizer fits all its cases: this one fits {}, and those before it {}; if that is by "
        "design, "
        "declare x_quant and act_quant for each case",
        fmt::join(mixed.here, ", "), fmt::join(mixed.before, ", "));
  }

  std::string operator()(const cause::BadProfile& bad) const {
    return (bad.illegal ? "no correct kernel has this profile: " : "the profile cannot be used: ") +
           bad.objection;
  }

  std::string operator()(const cause::Unwritten& unwritten) const {
    return fmt::format("never wrote {} of the {} elements of output '{}': the first is {} and the last {}",
                       unwritten.count, unwritten.elements, failure.tensor, index_text(unwritten.first),
                       index_text(unwritten.last));
  }

  std::string operator()(const std::vector<cause::DamagedBuffer>& buffers) const {
    std::string text;
    for (const cause::DamagedBuffer& buffer : buffers)
      text += (text.empty() ? "" : "\n") + damage_text(buffer);
    return text;
  }

  std::string operator()(const cause::TooFast& fast) const {
    return fmt::format(
        "it took {:.1f} µs, where the device needs at least {:.1f} µs. Either it skips work, or its work is "
        "not on the stream that was timed, or the device's ceilings are too low, which --hardware can "
        "correct",
        fast.median_us, fast.floor_us);
  }

  std::string operator()(const cause::Death& death) const {
    return fmt::format("the backend {} {}", ending_text(death.ending), activity(death.request));
  }

  std::string operator()(const cause::BrokenWorker& broken) const {
    constexpr auto kTexts =
        name_list("{0}", "its description is wrong: {0}", "the backend's reply is wrong: {0}",
                  "the backend corrupted the worker's protocol {1}: {0}",
                  "the backend flooded its output with {0} {1}", "its ranks fell out of step");
    return fmt::format(fmt::runtime(kTexts.at(static_cast<size_t>(broken.trouble))), failure.error,
                       activity(broken.request));
  }

  std::string operator()(const cause::Hang& hang) const {
    std::string text =
        fmt::format("the backend hung {}: no answer within {:g} s", activity(hang.request), hang.seconds);
    if (hang.suspended) return text + "; its process was suspended";
    if (hang.hung.count == 0) return text;
    text += hang.answered.count == 0
                ? "; no rank answered"
                : fmt::format("; {} answered, and {} did not", set_text("rank", hang.answered),
                              set_text("rank", hang.hung));
    if (hang.without_tokens.count > 0)
      text += "; " + set_text("rank", hang.without_tokens) + " had no tokens";
    return text;
  }
};

std::string message_text(const Failure& failure) {
  std::string text = failure.property.empty() ? "" : failure.property + ": ";
  if (failure.occasion.call != CallKind::First)
    text += occasion_text(failure.occasion) + (failure.property.empty() ? ": " : ", ");
  if (failure.after_restart) text += "the backend did not start again: ";
  if (failure.rank) text += fmt::format("rank {}: ", *failure.rank);
  return text + std::visit(CauseText{failure}, failure.cause) + failure.output;
}

}  // namespace

FailureWords failure_words(const Failure& failure) {
  const std::optional<KnownFault> fault = failure.fault_is_chance ? std::nullopt : failure.known_fault;
  if (failure.stored_words) {
    FailureWords words = *failure.stored_words;
    if (failure.fault_is_chance) words.known_fault.clear();
    return words;
  }
  return {.message = message_text(failure),
          .extent = failure.place ? extent_text(*failure.place) : "",
          .example = failure.example ? example_text(*failure.example) : "",
          .pattern = patterns_text(failure),
          .known_fault = fault ? fmt::format("{} ({})", fault->description, fault->name) : ""};
}

std::string replay_text(const Replay& replay) {
  if (replay.file.empty()) return replay.command;
  return replay.command + " " + shell_word((replay.file.starts_with('-') ? "./" : "") + replay.file);
}

std::string ending_text(const cause::ProcessEnding& ending) {
  using How = cause::ProcessEnding::How;
  const std::string name = death(ending, "").error;
  if (ending.how == How::Killed) {
    return fmt::format("was killed by {} ({})", name,
                       ending.number == SIGKILL ? "out of memory?" : strsignal(ending.number));
  }
  constexpr auto kTexts =
      name_list("exited with ", "", "closed the worker's socket", "ended with its supervisor",
                "was killed, with the launcher's task,", "was ended");
  return std::string(kTexts.at(static_cast<size_t>(ending.how))) + name;
}

}  // namespace moecheck
