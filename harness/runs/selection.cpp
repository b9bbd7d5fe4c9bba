#include "harness/runs/selection.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "cases/checkpoints/checkpoint.h"
#include "cases/files/find_cases.h"
#include "cases/rank_split.h"
#include "cases/recorded_case.h"
#include "cases/stand_ins.h"
#include "cases/suite.h"
#include "cases/tokens.h"
#include "harness/runs/recorded_routing.h"
#include "reference/core/error.h"
#include "reports/text.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

// One point on the axes of the command line. What is absent stays as the case has it.
struct Point {
  std::optional<std::string> scheme;
  std::optional<Rank> tp;
  std::optional<Rank> ep;
  std::optional<int64_t> tokens;
};

template <typename T>
std::vector<std::optional<T>> axis(const std::vector<T>& values) {
  if (values.empty()) return {std::nullopt};
  return {values.begin(), values.end()};
}

// The first rank is special, and the last has the largest offsets.
std::vector<Rank> ranks(std::optional<int64_t> size, Purpose purpose) {
  if (!size) return {};
  if (*size == 1 || purpose == Purpose::Time) return {{*size, 0}};
  return {{*size, 0}, {*size, *size - 1}};
}

// Tokens vary fastest, so that neighbours share their weights.
std::vector<Point> points(const Selection& selection, Purpose purpose) {
  std::vector<Point> result;
  for (const auto& scheme : axis(selection.schemes)) {
    for (const auto& tp : axis(ranks(selection.tp, purpose))) {
      for (const auto& ep : axis(ranks(selection.ep, purpose))) {
        for (const auto& tokens : axis(selection.tokens)) result.push_back({scheme, tp, ep, tokens});
      }
    }
  }
  return result;
}

// Those of --set, and --ranks: neither may be valid without the other.
std::string keys_of(const Selection& selection) {
  return selection.ranks ? fmt::format("{} ranks={}", selection.keys, *selection.ranks) : selection.keys;
}

CaseLine line_at(const CaseLine& line, const Point& point, const Selection& selection) {
  std::string keys;
  if (point.scheme) keys += fmt::format(" scheme={}", *point.scheme);
  if (point.tp) keys += fmt::format(" tp={} tp_rank={}", point.tp->size, point.tp->index);
  if (point.ep) keys += fmt::format(" ep={} ep_rank={}", point.ep->size, point.ep->index);
  if (point.tokens) keys += fmt::format(" tokens={}", *point.tokens);
  if (selection.seed) keys += fmt::format(" seed={}", *selection.seed);
  return with_keys(with_keys(line, keys), keys_of(selection));
}

bool is_path(const std::string& text) {
  std::error_code unusable;
  return fs::exists(text, unusable) || text.ends_with(".safetensors") || text.ends_with(".json") ||
         (text.find('/') != std::string::npos && text.find('=') == std::string::npos);
}

// A preset keeps its name in the line.
CaseLine model_line(const std::string& name) {
  if (is_path(name)) return case_line_for(model_from_config(name));
  const Model& preset = find_model(name);
  return parse_case_line(preset.name + " " + preset.scheme);
}

std::string named_as(std::string_view option, const std::string& value) {
  return fmt::format("{} {}", option, shell_word(value));
}

std::vector<std::string> named_axes(const Selection& selection) {
  std::vector<std::string> named;
  named.reserve(selection.schemes.size() + selection.tokens.size());
  for (const std::string& scheme : selection.schemes) named.push_back(named_as("--scheme", scheme));
  for (const int64_t tokens : selection.tokens) named.push_back(named_as("--tokens", std::to_string(tokens)));
  return named;
}

bool is_scheme(const std::string& name, const Scheme& scheme) {
  const Scheme wanted = find_scheme(name);
  return wanted.name == scheme.name && wanted.fnuz == scheme.fnuz;
}

class Selector {
 public:
  Selector(const Selection& selection, Purpose purpose) : selection_(selection), purpose_(purpose) {}

  SelectedCases run() {
    for (const std::string& scheme : selection_.schemes) find_scheme(scheme);
    if (!selection_.routing.empty()) {
      if (!selection_.suite.empty() || (selection_.cases.empty() && selection_.models.empty()))
        refuse("--routing needs --model or a case line, and no suite");
      routing_.emplace(selection_.routing);
    }
    selected_.named = named_axes(selection_);
    for (const std::string& text : selection_.cases) {
      answering(shell_word(text), [&] { add_argument(text); });
    }
    const bool sized = !selection_.tokens.empty() || selection_.tp || selection_.ep;
    if (!selection_.lines.empty()) {
      for (const std::string& text : selection_.lines) add_line(parse_case_line(text), "", false);
    } else if (!selection_.suite.empty()) {
      add_suite(selection_.suite);
    } else if (!selection_.models.empty()) {
      for (const std::string& name : selection_.models)
        answering(named_as("--model", name), [&] { add_layer(model_line(name)); });
    } else if (selection_.cases.empty() && purpose_ == Purpose::Time) {
      add_suite("grid");
    } else if (selection_.cases.empty() && sized) {
      add_layer(parse_case_line("bf16"));
    } else if (selection_.cases.empty()) {
      add_suite(selection_.ranks ? "ranks" : "smoke");
    }
    if (selection_.layer && !has_checkpoint_)
      refuse("--layer picks a checkpoint's layer, and no checkpoint was given");
    if (routing_) std::ranges::for_each(selected_.cases, [&](SelectedCase& selected) { reroute(selected); });
    settle_ranks();
    for (SelectedCase& selected : selected_.cases)
      std::ranges::move(axes_answered(selection_, selected), std::back_inserter(selected.answers));
    return std::move(selected_);
  }

 private:
  // Without --ranks, the cases' own number stands, so that a result's line is enough to replay it.
  void settle_ranks() {
    std::optional<int64_t> ranks = selection_.ranks;
    for (SelectedCase& selected : selected_.cases) {
      if (selected.loaded && selection_.ranks && rank_count(selected.loaded->problem) == 0) {
        Problem& problem = selected.loaded->problem;
        if (op_of(problem) != Op::MoeLayer)
          refuse("only a layer has ranks, and this is the op {}", kOpNames.name(op_of(problem)));
        layer_spec(problem).collective = Collective{*ranks};
        check_collective(problem);
      }
      const int64_t own = selected.line ? selected.line->ranks : rank_count(selected.loaded->problem);
      if (ranks.value_or(own) != own) {
        refuse("one run has one number of ranks, and '{}' has {} where another case or --ranks has {}",
               selected.line ? to_string(*selected.line) : selected.loaded->line, own, *ranks);
      }
      ranks = own;
    }
    selected_.ranks = ranks.value_or(0);
  }

  void reroute(SelectedCase& selected) const {
    if (!selected.line) refuse("--routing changes case lines, and {} is none", selected.arguments.front());
    selected = {.loaded = routing_->apply_to(*selected.line),
                .arguments = {to_string(*selected.line), "--routing", selection_.routing},
                .answers = selected.answers};
  }

  // The cases that `add_cases` adds answer to `name`.
  void answering(const std::string& name, const std::function<void()>& add_cases) {
    selected_.named.push_back(name_ = name);
    add_cases();
    name_.clear();
  }

  SelectedCase& add(const std::string& line, SelectedCase selected) {
    const auto [place, is_new] = places_.try_emplace(line, selected_.cases.size());
    if (is_new) selected_.cases.push_back(std::move(selected));
    SelectedCase& added = selected_.cases[place->second];
    if (!name_.empty() && std::ranges::count(added.answers, name_) == 0) added.answers.push_back(name_);
    return added;
  }

  SelectedCase& add_line(const CaseLine& line, const std::string& group, bool resizable) {
    return add(to_string(line), {.line = line, .group = group, .resizable = resizable});
  }

  void add_loaded(Case loaded, std::vector<std::string> arguments) {
    const std::string line = loaded.line;
    add(line, {.loaded = std::move(loaded), .arguments = std::move(arguments)});
  }

  void add_argument(const std::string& text) {
    if (!is_path(text)) {
      const std::string with_ranks =
          selection_.ranks ? fmt::format("{} ranks={}", text, *selection_.ranks) : text;
      for (const Point& point : points(selection_, purpose_))
        add_line(line_at(parse_case_line(with_ranks), point, selection_), "", false);
      return;
    }
    if (text.ends_with(".json"))
      refuse("{} is no case: give a suite with --suite, or a config.json with --model", text);
    const std::vector<fs::path> found = find_cases(text);
    if (found.empty()) refuse("{}: it holds no .safetensors file and no checkpoint", text);
    for (const fs::path& path : found) {
      if (is_checkpoint_folder(path)) {
        for (const Point& point : points(selection_, purpose_)) add_checkpoint(path, point);
      } else {
        add_file(path);
      }
    }
  }

  void add_file(const fs::path& path) {
    if (!selection_.tokens.empty() || selection_.tp || selection_.ep || !selection_.keys.empty()) {
      refuse("{} is a recorded case, which --tokens, --tp, --ep and --set cannot change", path.string());
    }
    Case recorded = read_case_file(path);
    if (const std::optional<Scheme> scheme = scheme_of(recorded.problem); scheme && !picks(*scheme)) return;
    add_loaded(std::move(recorded), {path.string()});
  }

  void add_checkpoint(const fs::path& path, const Point& point) {
    if (!selection_.keys.empty()) refuse("--set changes case lines, and {} is a checkpoint", path.string());
    has_checkpoint_ = true;
    std::vector<std::string> arguments{path.string()};
    const auto repeat = [&](const char* option, const auto& value) {
      if (value) arguments.insert(arguments.end(), {option, fmt::format("{}", *value)});
    };
    repeat("--layer", selection_.layer);
    repeat("--scheme", point.scheme);
    repeat("--tokens", point.tokens);
    repeat("--seed", selection_.seed);
    repeat("--tp", selection_.tp);
    repeat("--ep", selection_.ep);
    const CheckpointOptions options{
        selection_.layer,          point.scheme.value_or(""), point.tokens, selection_.seed.value_or(0),
        point.tp.value_or(Rank{}), point.ep.value_or(Rank{})};
    add_loaded(load_checkpoint_case(path, options), std::move(arguments));
  }

  void add_layer(const CaseLine& layer) {
    Selection crossed = selection_;
    if (crossed.tokens.empty())
      crossed.tokens = routing_ ? std::vector{routing_->tokens()} : std::vector<int64_t>{1, 16, 128};
    const auto count = static_cast<int64_t>(crossed.tokens.size());
    const std::vector<Point> all = points(crossed, purpose_);
    for (auto first = all.begin(); first != all.end(); first += count) {
      for (const char* variation : {"", "route=logits", "data=lattice", "spread=gap", "load=one_rank"}) {
        if ((purpose_ == Purpose::Time || routing_) && *variation != '\0') continue;
        for (auto point = first; point != first + count; ++point)
          add_variation(line_at(layer, *point, selection_), variation,
                        *variation == '\0' && point + 1 == first + count);
      }
    }
  }

  void add_variation(const CaseLine& plain, std::string_view variation, bool soaks) {
    CaseLine line = plain;
    if (variation == "data=lattice") {
      line.data = Data::Lattice;
      if (lattice_obstacle(line)) return;
    } else {
      try {
        line = with_keys(plain, variation);
      } catch (const InputError&) {
        return;  // --set asked for something that only given routing can have, or there are no ranks
      }
    }
    SelectedCase& added = add_line(with_keys(line, selection_.keys), "", false);
    added.properties = soaks ? Properties::Soak : Properties::All;
    added.worth_timing |= variation.empty() && !selection_.models.empty();
  }

  bool picks(const Scheme& scheme) const {
    return selection_.schemes.empty() ||
           std::ranges::any_of(selection_.schemes,
                               [&](const std::string& name) { return is_scheme(name, scheme); });
  }

  bool picks(const CaseLine& line) const {
    const auto is_model = [&](const std::string& name) { return find_model(name).name == line.model; };
    return (!has_scheme(line.op) || picks(line.scheme)) &&
           (selection_.models.empty() || std::ranges::any_of(selection_.models, is_model)) &&
           (selection_.tokens.empty() || std::ranges::count(selection_.tokens, line.tokens) > 0) &&
           selection_.tp.value_or(line.tp.size) == line.tp.size &&
           selection_.ep.value_or(line.ep.size) == line.ep.size;
  }

  void add_suite(const std::string& name) {
    Suite suite = load_suite(name);
    for (const std::string& scheme : selection_.schemes) add_cases_in(find_scheme(scheme), suite);
    selected_.suite = suite.name;
    selected_.ladder = suite.ladder;
    for (const std::string& model : selection_.models) selected_.named.push_back(named_as("--model", model));
    std::vector<std::string> left_out;
    for (const SuiteGroup& group : suite.groups) {
      for (CaseLine line : group.cases) {
        if (!picks(line)) continue;
        if (__builtin_add_overflow(line.seed, selection_.seed.value_or(0), &line.seed))
          refuse("--seed is added to the seeds of suite {}, and the sum passes 2^63", suite.name);
        try {
          SelectedCase& added = add_line(with_keys(line, keys_of(selection_)), group.name, true);
          added.properties = group.properties;
          added.follows_previous =
              group.sequence && &added != selected_.cases.data() && (&added - 1)->group == group.name;
          for (const std::string& model : selection_.models) {
            if (find_model(model).name == line.model) added.answers.push_back(named_as("--model", model));
          }
        } catch (const InputError& error) {
          if (!selection_.ranks) throw;
          left_out.emplace_back(error.what());
        }
      }
    }
    if (left_out.empty()) return;
    if (selected_.cases.empty()) refuse("no case of {} can run on ranks: {}", suite.name, left_out.front());
    fmt::print("{} of the suite's cases cannot run on {} ranks, and are left out.\n", left_out.size(),
               *selection_.ranks);
  }

  const Selection& selection_;
  Purpose purpose_;
  SelectedCases selected_;
  std::map<std::string, size_t> places_;  // by line
  std::string name_;
  std::optional<RecordedRouting> routing_;
  bool has_checkpoint_ = false;
};

}  // namespace

std::vector<std::string> axes_answered(const Selection& selection, const SelectedCase& selected) {
  std::optional<Scheme> scheme;
  if (selected.line && has_scheme(selected.line->op)) scheme = selected.line->scheme;
  if (selected.loaded) scheme = scheme_of(selected.loaded->problem);
  Selection own{.schemes = selection.schemes, .tokens = selection.tokens};
  std::erase_if(own.schemes, [&](const std::string& name) { return !scheme || !is_scheme(name, *scheme); });
  std::erase_if(own.tokens, [&](int64_t tokens) {
    return tokens != (selected.line ? selected.line->tokens : token_count(selected.loaded->problem));
  });
  return named_axes(own);
}

SelectedCases select_cases(const Selection& selection, Purpose purpose) {
  return purpose == Purpose::Fuzz ? SelectedCases{.suite = "fuzz",
                                                  .ranks = selection.ranks.value_or(0),
                                                  .named = named_axes(selection)}
                                  : Selector(selection, purpose).run();
}

}  // namespace moecheck
