#include "reports/migration/results_0_1.h"

#include <algorithm>

#include "reports/command_words.h"
#include "reports/migration/sentences_0_1.h"
#include "reports/text.h"

namespace moecheck {
namespace {

// Undoes shell_command().
std::vector<std::string> unquoted_words(std::string_view command) {
  std::vector<std::string> words(1);
  bool quoted = false;
  for (size_t i = 0; i < command.size(); ++i) {
    if (command[i] == '\'') {
      quoted = !quoted;
    } else if (!quoted && command[i] == ' ') {
      words.emplace_back();
    } else {
      if (!quoted && command[i] == '\\' && i + 1 < command.size()) ++i;
      words.back() += command[i];
    }
  }
  return words;
}

Replay replay_from(const std::string& command) {
  const std::string file = unquoted_words(command).back();
  const std::string last_word = " " + shell_word(file);
  if (!file.ends_with(".safetensors") || !command.ends_with(last_word)) return {command};
  return {command.substr(0, command.size() - last_word.size()), file};
}

// "gate and up are swapped (gate-up-swapped)"
KnownFault fault_from(const std::string& text) {
  const size_t open = text.rfind('(');
  if (open == std::string::npos || !text.ends_with(')')) return {text};
  return {text.substr(open + 1, text.size() - open - 2)};
}

// The texts that stand for each '|' of `form`, if `text` has that form.
std::optional<std::vector<std::string>> blanks_in(std::string_view text, std::string_view form) {
  std::vector<std::string> blanks;
  size_t end = form.find('|');
  if (!text.starts_with(form.substr(0, end))) return std::nullopt;
  while (end != std::string_view::npos) {
    text.remove_prefix(end);
    form.remove_prefix(end + 1);
    end = form.find('|');
    const size_t length = form.empty() ? text.size() : text.find(form.substr(0, end));
    if (length == std::string_view::npos) return std::nullopt;
    blanks.emplace_back(text.substr(0, length));
    text.remove_prefix(length);
  }
  return blanks;
}

Unmet unmet_from(const std::string& text) {
  const auto count_in = [](const std::string& words) {
    const std::vector<int64_t> numbers = integers_in(words, true);
    return numbers.empty() ? 0 : numbers.front();
  };
  if (const auto b = blanks_in(text, "| is required, and | did not take |"))
    return {UnmetKind::RequiredRefused, (*b)[1], (*b)[0], count_in((*b)[2])};
  if (const auto b = blanks_in(text, "| is required, and no case of it ran on |"))
    return {UnmetKind::RequiredNotProved, (*b)[1], (*b)[0]};
  if (const auto b = blanks_in(text, "no one quantizer fits all of |'s | cases"))
    return {UnmetKind::MixedQuantizers, (*b)[0], (*b)[1]};
  if (const auto b = blanks_in(text, "| is incomplete: it has |"))
    return {UnmetKind::ShardIncomplete, "", (*b)[0], count_in((*b)[1])};
  if (const auto b = blanks_in(text, "| differs from the others: |"))
    return {UnmetKind::ShardDiffers, "", (*b)[0], 0, (*b)[1]};
  if (const auto b = blanks_in(text, "shard | is missing")) return {UnmetKind::ShardsMissing, "", (*b)[0], 1};
  if (const auto b = blanks_in(text, "shards | are missing"))
    return {UnmetKind::ShardsMissing, "", (*b)[0], std::ssize(split_at((*b)[0], ", "))};
  if (const auto b = blanks_in(text, "| could not start")) return {UnmetKind::NotStarted, (*b)[0]};
  if (text.starts_with("the shards overlap")) return {UnmetKind::ShardsOverlap};
  return {UnmetKind::NeverChecked, "", text};
}

}  // namespace

Failure failure_from_0_1(const StoredOutcome& stored) {
  const Diagnosis& diagnosis = stored.diagnosis;
  const MessageFacts facts = read_message_0_1(stored.status, stored.message, false);
  Failure failure;
  if (!facts.kinds.empty()) {
    failure = {.kind = facts.kinds.front(), .error = facts.error};
    failure.output = facts.rest.substr(std::min(facts.rest.find('\n'), facts.rest.size()));
  } else if (diagnosis.stage.empty() || stored.status == Status::Crash) {
    failure = quoting(stored.status == Status::Fail ? FailureKind::MalformedOutput : FailureKind::Error,
                      facts.rest);
  }
  failure.property = facts.property.value_or("");
  failure.occasion.call = facts.call;
  failure.rank = facts.rank;
  failure.stage = diagnosis.stage;
  failure.tensor = facts.tensor;
  failure.size = facts.size;
  if (!diagnosis.extent.empty()) failure.place = read_extent_0_1(diagnosis.extent);
  for (const PatternFacts& pattern : read_patterns_0_1(diagnosis.pattern, diagnosis.stage)) {
    if (pattern.kinds.empty()) continue;
    const PatternKind kind = pattern.kinds.front();
    failure.patterns.push_back({kind, pattern.numbers});
    if (pattern.gain) failure.size.gain = pattern.gain;
    failure.size.not_finite |= kind == PatternKind::Nans || kind == PatternKind::NotFinite;
  }
  if (!diagnosis.known_fault.empty()) failure.known_fault = fault_from(diagnosis.known_fault);
  failure.replay = replay_from(diagnosis.replay);
  return failure;
}

void complete_run_from_0_1(StoredRun& run, const std::vector<std::string>& unmet) {
  if (run.request.empty() && !run.command.empty()) run.request = request_in(unquoted_words(run.command));
  if (run.unmet.empty()) std::ranges::transform(unmet, std::back_inserter(run.unmet), unmet_from);
  for (Device& device : run.devices) {
    const auto mark = [](Ceiling& ceiling) {
      ceiling.attained |= ceiling.source.ends_with("; the device may do better");
    };
    if (device.bandwidth) mark(*device.bandwidth);
    for (auto& [type, peak] : device.peaks) mark(peak);
  }
}

}  // namespace moecheck
