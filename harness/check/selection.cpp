#include "harness/check/selection.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "cases/checkpoints/checkpoint.h"
#include "cases/files/find_cases.h"
#include "cases/recorded_case.h"
#include "cases/suite.h"
#include "harness/check/recorded_routing.h"
#include "reference/core/error.h"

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
    for (const std::string& text : selection_.cases) add_argument(text);
    const bool sized = !selection_.tokens.empty() || selection_.tp || selection_.ep;
    if (!selection_.suite.empty()) {
      add_suite(selection_.suite);
    } else if (!selection_.models.empty()) {
      for (const std::string& name : selection_.models) add_layer(model_line(name));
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
    return std::move(selected_);
  }

 private:
  // Without --ranks, the cases' own number stands, so that a result's line is enough to replay it.
  void settle_ranks() {
    std::optional<int64_t> ranks = selection_.ranks;
    for (SelectedCase& selected : selected_.cases) {
      if (selected.loaded && selection_.ranks && !selected.loaded->problem.params.has("ranks")) {
        selected.loaded->problem.params.merge(collective_params(*ranks, Spread::Even, Placement::Linear));
        check_collective(selected.loaded->problem);
      }
      const int64_t own =
          selected.line ? selected.line->ranks : selected.loaded->problem.params.integer("ranks", 0);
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
                .arguments = {to_string(*selected.line), "--routing", selection_.routing}};
  }

  void add_line(const CaseLine& line, const std::string& group, bool resizable) {
    if (lines_.insert(to_string(line)).second)
      selected_.cases.push_back({.line = line, .group = group, .resizable = resizable});
  }

  void add_loaded(Case loaded, std::vector<std::string> arguments) {
    if (lines_.insert(loaded.line).second)
      selected_.cases.push_back({.loaded = std::move(loaded), .arguments = std::move(arguments)});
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
    const Params& params = recorded.problem.params;
    if (!selection_.schemes.empty() && !(params.has("scheme") && picks(scheme_from_params(params)))) return;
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
          add_variation(line_at(layer, *point, selection_), variation);
      }
    }
  }

  void add_variation(const CaseLine& plain, std::string_view variation) {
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
    add_line(with_keys(line, selection_.keys), "", false);
  }

  bool picks(const Scheme& scheme) const {
    return std::ranges::any_of(selection_.schemes, [&](const std::string& name) {
      const Scheme wanted = find_scheme(name);
      return wanted.name == scheme.name && wanted.fnuz == scheme.fnuz;
    });
  }

  bool picks(const CaseLine& line) const {
    const auto is_model = [&](const std::string& name) { return find_model(name).name == line.model; };
    return (selection_.schemes.empty() || (line.op != Op::Route && picks(line.scheme))) &&
           (selection_.models.empty() || std::ranges::any_of(selection_.models, is_model)) &&
           (selection_.tokens.empty() || std::ranges::count(selection_.tokens, line.tokens) > 0) &&
           selection_.tp.value_or(line.tp.size) == line.tp.size &&
           selection_.ep.value_or(line.ep.size) == line.ep.size;
  }

  void add_suite(const std::string& name) {
    const Suite suite = load_suite(name);
    selected_.suite = suite.name;
    selected_.ladder = suite.ladder;
    std::vector<std::string> left_out;
    for (const SuiteGroup& group : suite.groups) {
      for (CaseLine line : group.cases) {
        if (!picks(line)) continue;
        if (__builtin_add_overflow(line.seed, selection_.seed.value_or(0), &line.seed))
          refuse("--seed is added to the seeds of suite {}, and the sum passes 2^63", suite.name);
        try {
          add_line(with_keys(line, keys_of(selection_)), group.name, true);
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
  std::set<std::string> lines_;
  std::optional<RecordedRouting> routing_;
  bool has_checkpoint_ = false;
};

}  // namespace

SelectedCases select_cases(const Selection& selection, Purpose purpose) {
  return purpose == Purpose::Fuzz ? SelectedCases{.suite = "fuzz"} : Selector(selection, purpose).run();
}

}  // namespace moecheck
