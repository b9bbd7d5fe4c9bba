#include "reports/migration/sentences_0_1.h"

#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

namespace moecheck {
namespace {

constexpr auto kOldProperties = name_list(
    "rerun", "deterministic", "token-order", "larger-batch", "small-after-large", "batch-invariant",
    "expert-order", "two-weight-sets", "nan-rows", "nan-experts", "ep-sum", "tp-sum", "graph-replay",
    "graph-new-inputs", "graph-after-larger", "graph-reload", "finite-rows", "capacity");

// In the order of CallKind. '#' is a number.
constexpr auto kOldCalls = name_list(
    "", "when asked for its stages: ", "while it was timed: ", "a call past it must be refused or be right; ",
    "with only as many tokens as that, ", "in a second call, with other bytes in its outputs and workspace, ",
    "in rows outside the sample that hold NaN or infinity, ",
    "in rows outside the sample, which then gave other results, ", "with the tokens in reverse order, ",
    "in a batch of #, ", "after a larger call, ", "while it was captured, ", "in a graph's replay, ",
    "in a graph's replay on other inputs, ", "in a graph's replay after a larger call outside it, ",
    "in a graph's replay after its weights were rewritten, ", "while the graph was destroyed, ",
    "with the experts in reverse order, ", "after a call with other weights of the same shapes, ",
    "with NaN in x for every third token, from token 1, ",
    "on the last token alone, with NaN in the experts that it does not use, ", "on rank # of #, ",
    "on the whole layer, ");

// The stretches of each kind's sentences that hold no name or number, with '|' between them.
constexpr std::array<std::pair<FailureKind, std::string_view>, 11> kOldPhrases{{
    {FailureKind::UnwrittenOutput, "never wrote | elements of output '"},
    {FailureKind::StrayWrite,
     "wrote before the start of |wrote past the end of |: first at byte offset |wrote to the padding after "
     "row |the graph wrote to memory that was freed after its capture and allocated again"},
    {FailureKind::ChangedInput, "changed input '|changed weight '|: first at element "},
    {FailureKind::ChangedBits,
     " has other bits than in the first call|its bits changed, though it claims to be deterministic|the "
     "reference gave other bits on one thread"},
    {FailureKind::MixedQuantizers,
     "no one quantizer fits all its cases|no one quantizer fits the rows of all its ranks|declare x_quant "
     "and "
     "act_quant for each case"},
    {FailureKind::BadProfile, "the profile cannot be used: |no correct kernel has this profile: "},
    {FailureKind::WrongValues,
     "outputs are off by up to | times their bound|the RMS error of token | times its bound|outputs are not "
     "finite, or not 0 where there is no route|the gain of |, not 1 +- |, with the nearest quantizer, |every "
     "correct kernel gives the expected bits on this data|the bits are not those of |, and no other legal "
     "arithmetic gives them|, but the result is within the bound of legal arithmetic|the result is wrong|"
     "elements lie outside what legal arithmetic can give|bytes are out of place|no legal quantizer fits, "
     "and "
     "| verdict fails|it has experts |, but legal ones run from |'s logit is "},
    {FailureKind::MalformedOutput, "the backend gave no "},
    {FailureKind::Hang, "the backend hung |: no answer within "},
    {FailureKind::Died,
     "the backend was killed|the backend exited with code |the backend closed the worker's socket|the "
     "backend "
     "ended with its supervisor|the backend was ended"},
    {FailureKind::BrokenWorker,
     "the backend corrupted the worker's protocol |the backend flooded its output with |the backend's reply "
     "is wrong: |its description is wrong: |its ranks fell out of step"},
}};

// In the order of PatternKind, as skeleton_of() takes them.
constexpr auto kOldPatterns = name_list(
    "never written", "only the signs of zeros differ", "STAGE", "out is all zeros",
    "the wrong values are zero", "the wrong values are NaN", "the wrong values are not finite",
    "each is one step nearer to zero, as if truncated", "each is one step off", "a uniform gain of 1",
    "a uniform gain of -1", "token 1 holds the result of token 1", "periodic: columns 1 of every 1",
    "periodic: tokens 1 of every 1", "the ragged last tile of columns, from 1", "the last tile of 1 columns",
    "one tile of 1 columns", "the columns from 1 on", "a band of columns", "the last token",
    "the last tokens, from 1 on", "expert 1 alone, in 1 of its 1 rows",
    "only rows that no expert here serves", "the experts from 1 on", "slot 1 alone",
    "the last row of an expert", "the last row of an expert, alone in a tile after its first 1",
    "the last row of an expert's tiles of 1", "the first row of an expert's later tiles of 1",
    "an expert's ragged last tile of 1 rows", "an expert's rows after its first 1",
    "token 1 holds the result of token 1 of rank 1", "token 1 lacks its route to expert 1 on rank 1",
    "token 1 lacks its routes to rank 1", "token 1 lacks its routes to all other ranks");

bool is_numeral(char c) { return c >= '0' && c <= '9'; }
bool has_part(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// The length of the number, or list of numbers, that starts `text`.
size_t number_length(std::string_view text) {
  size_t length = 0;
  for (size_t i = 0;
       i < text.size() && (is_numeral(text[i]) || (i > 0 && has_part(".,-+e", text.substr(i, 1)))); ++i) {
    if (is_numeral(text[i])) length = i + 1;
  }
  return length;
}

// Takes `form` off the front of `text`, if it is there.
bool take_front(std::string_view& text, std::string_view form) {
  std::string_view rest = text;
  bool after_wildcard = false;
  for (const char c : form) {
    // The gate printed '*' for a number together with the mark that followed it.
    if (std::exchange(after_wildcard, c == '#' && rest.starts_with('*')) && !rest.starts_with(c)) continue;
    const size_t length = c == '#' && !rest.starts_with('*') ? number_length(rest) : 1;
    if (rest.empty() || length == 0 || (c != '#' && c != rest.front())) return false;
    rest.remove_prefix(length);
  }
  text = rest;
  return true;
}

std::string_view text_after(std::string_view text, std::string_view marker) {
  return has_part(text, marker) ? text.substr(text.find(marker) + marker.size()) : std::string_view();
}

std::optional<double> magnitude_after(std::string_view text, std::string_view marker) {
  const std::string_view rest = text_after(text, marker);
  double number = 0;
  const bool read = std::from_chars(rest.begin(), rest.end(), number).ec == std::errc();
  return read && std::isfinite(number) ? std::optional(std::abs(number)) : std::nullopt;
}

// The same for all numbers, for singular and plural, and for rows and tokens.
std::string skeleton_of(std::string_view text) {
  std::string skeleton;
  while (!text.empty()) {
    if (take_front(text, "row")) skeleton += "token";
    const size_t length = number_length(text);
    if (!text.empty() && text.front() != 's') skeleton += length > 0 ? '#' : text.front();
    text.remove_prefix(std::min(std::max<size_t>(length, 1), text.size()));
  }
  return skeleton;
}

void take_circumstances(std::string_view& text, MessageFacts& facts) {
  if (!text.starts_with('*')) facts.property = "";
  for (const std::string_view property : kOldProperties) {
    const std::string name(property);
    if (take_front(text, name + ": ") || ((text.starts_with(name + "*") || text.starts_with(name + ":*")) &&
                                          take_front(text, text.substr(0, text.find('*'))))) {
      facts.property = name;
      break;
    }
  }
  for (size_t call = 1; call < kOldCalls.size(); ++call) {
    if (take_front(text, kOldCalls[call])) facts.call = static_cast<CallKind>(call);
  }
  take_front(text, "the backend did not start again: ");
  const std::vector<int64_t> numbers = integers_in(text.substr(0, text.find(':')));
  if (take_front(text, "rank #: ") && !numbers.empty()) facts.rank = numbers.front();
}

std::string ending_in(std::string_view line) {
  for (const std::string_view start : {"SIG", "signal ", "code "}) {
    const std::string_view rest = text_after(line, start);
    const size_t length =
        std::min(rest.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"), rest.size());
    if (length > 0) return std::string(start).append(rest.substr(0, length));
  }
  return "";
}

std::optional<Verdict> verdict_in(std::string_view line) {
  if (has_part(line, "every correct kernel")) return Verdict::Lattice;
  if (has_part(line, "the bits are not")) return Verdict::BitExact;
  if (has_part(line, " times ") || has_part(line, "the gain of")) return Verdict::Bounded;
  return std::nullopt;
}

PatternFacts read_pattern(std::string_view text, const std::string& stage) {
  PatternFacts facts{.numbers = integers_in(text), .gain = magnitude_after(text, "gain of ")};
  std::string sentence(text);
  // "periodic: 40 tokens from 2 to 97 of every 8" has the form of a list.
  if (text.starts_with("periodic: ") && has_part(text, " to ")) {
    sentence = std::string(has_part(text, "column") ? "periodic: columns" : "periodic: tokens") +
               " 1 of every " + std::string(text_after(text, " of every "));
  }
  const std::string skeleton = skeleton_of(sentence);
  for (size_t kind = 0; kind < kOldPatterns.size(); ++kind) {
    const bool of_stage = static_cast<PatternKind>(kind) == PatternKind::StageAllZeros;
    if (of_stage && stage == "out") continue;
    const std::string form =
        skeleton_of(of_stage ? stage + " is all zeros" : std::string(kOldPatterns[kind]));
    if (fnmatch(skeleton.c_str(), form.c_str(), FNM_NOESCAPE) == 0)
      facts.kinds.push_back(static_cast<PatternKind>(kind));
  }
  if (has_part(text, "periodic")) facts.numbers = integers_in(text_after(text, " of every "));
  if (has_part(text, "gain") || has_part(text, "all zeros")) facts.numbers.clear();
  return facts;
}

// "tokens 0,4-7" or "40 tokens from 2 to 97"
IndexSet read_set(std::string_view text) {
  const bool counted = has_part(text, " from ");
  const std::vector<int64_t> numbers = integers_in(text, counted);
  if (numbers.empty() || has_part(text, "*")) return {};
  if (counted) return numbers.size() == 3 ? IndexSet{numbers[0], numbers[1], numbers[2]} : IndexSet{};
  IndexSet set{.first = numbers.front(), .last = numbers.back()};
  for (const std::string_view run : split_at(text, ",")) {
    const std::vector<int64_t> ends = integers_in(run);
    if (!ends.empty()) set.count += std::max<int64_t>(ends.back() - ends.front(), 0) + 1;
  }
  return set;
}

}  // namespace

std::vector<std::string_view> split_at(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (end > 0) parts.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + separator.size(), text.size()));
  }
  return parts;
}

std::vector<int64_t> integers_in(std::string_view text, bool grouped) {
  constexpr int64_t kLargest = int64_t{1} << 40;  // so that no sum of them overflows
  std::vector<int64_t> numbers;
  bool inside = false;
  for (const char c : text) {
    if (is_numeral(c)) {
      if (!inside) numbers.push_back(0);
      numbers.back() = std::min(numbers.back() * 10 + (c - '0'), kLargest);
    }
    inside = is_numeral(c) || (inside && grouped && c == ',');
  }
  return numbers;
}

MessageFacts read_message_0_1(Status status, std::string_view text, bool has_wildcards) {
  MessageFacts facts;
  take_circumstances(text, facts);
  facts.rest = text;
  const std::string_view line = text.substr(0, text.find('\n'));
  const std::vector<std::string_view> pieces = has_wildcards ? split_at(line, "*") : std::vector{line};
  for (const auto& [kind, phrases] : kOldPhrases) {
    const auto speaks_of_it = [&](std::string_view phrase) {
      return std::ranges::any_of(pieces, [&](std::string_view piece) {
        // A backend's own error may hold any short word.
        return has_part(piece, phrase) || (has_wildcards && (status == Status::Fail || piece.size() > 8) &&
                                           piece.size() > 3 && has_part(phrase, piece));
      });
    };
    if (status_of(kind) == status && std::ranges::any_of(split_at(phrases, "|"), speaks_of_it))
      facts.kinds.push_back(kind);
  }
  if (status == Status::Crash && has_part(line, "killed by SIG")) facts.kinds = {FailureKind::Died};
  if (status == Status::Timeout) facts.kinds = {FailureKind::Hang};
  if (facts.kinds.empty()) return facts;

  const FailureKind kind = facts.kinds.front();
  if (kind == FailureKind::Died) facts.error = ending_in(line);
  if (kind == FailureKind::ChangedBits && has_part(line, " has other"))
    facts.tensor = line.substr(0, line.find(' '));
  if (kind == FailureKind::UnwrittenOutput || kind == FailureKind::StrayWrite ||
      kind == FailureKind::ChangedInput || kind == FailureKind::MalformedOutput) {
    const std::string_view name = text_after(line, "'");
    facts.tensor = has_part(line, "the workspace") ? "workspace" : name.substr(0, name.find('\''));
  }
  if (facts.property == "" && kind == FailureKind::WrongValues) facts.verdict = verdict_in(line);
  facts.size.within_bound = has_part(line, "within the bound");
  facts.size.times_bound = magnitude_after(line, has_part(line, "the RMS error") ? " is " : "off by up to ");
  return facts;
}

bool is_wording_of_0_1(std::string_view text) {
  const auto holds_it = [&](std::string_view phrase) { return has_part(phrase, text); };
  return !read_message_0_1(Status::Crash, text, true).kinds.empty() || has_part(text, "SIG") ||
         has_part(text, "the backend hung") || has_part(text, "no answer within") ||
         std::ranges::any_of(kOldCalls, holds_it) || holds_it("the backend hung : no answer within  s") ||
         holds_it(" in run: ") || holds_it("\nits last output:\n");
}

std::vector<PatternFacts> read_patterns_0_1(std::string_view text, const std::string& stage) {
  std::vector<PatternFacts> patterns;
  for (const std::string_view sentence : split_at(text, "; "))
    patterns.push_back(read_pattern(sentence, stage));
  return patterns;
}

ErrorPlace read_extent_0_1(std::string_view text) {
  ErrorPlace place;
  for (std::string_view part : split_at(text, ", ")) {
    if (has_part(part, " of ")) {
      const auto count_in = [](std::string_view side) {
        const std::vector<int64_t> numbers = integers_in(side, true);
        return numbers.size() == 1 && number_length(side) == std::min(side.find(' '), side.size())
                   ? numbers[0]
                   : 0;
      };
      place.wrong = count_in(part.substr(0, part.find(" of ")));
      place.compared = count_in(text_after(part, " of "));
    } else if (has_part(part, "expert")) {
      place.experts = read_set(part);
    } else {
      (has_part(part, "column") ? place.columns : place.rows) = read_set(part);
    }
  }
  return place;
}

}  // namespace moecheck
