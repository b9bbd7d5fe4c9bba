// From the command line's cases, suite, models and axes to the cases of a run.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cases/suite.h"

namespace moecheck {

// With a suite, `models`, `schemes` and `tokens` pick among its cases. Otherwise they are axes to cross.
struct Selection {
  std::vector<std::string> cases;  // lines, files and folders
  std::vector<std::string> lines;  // that a command made, in place of all else
  std::string suite;
  std::vector<std::string> models;
  std::vector<std::string> schemes;
  std::vector<int64_t> tokens;
  std::optional<int64_t> tp;
  std::optional<int64_t> ep;
  std::optional<int64_t> ranks;
  std::optional<int64_t> layer;
  std::optional<int64_t> seed;
  std::string keys;     // of case lines, set on every one
  std::string routing;  // a file whose ids replace those of every case line
};

// Checking takes each model three ways and two ranks; timing takes one of each; fuzzing draws its own cases.
enum class Purpose : uint8_t { Check, Time, Fuzz };

struct SelectedCase {
  std::optional<CaseLine> line;        // of a generated case
  std::optional<Case> loaded;          // any other
  std::vector<std::string> arguments;  // that select a loaded case alone
  std::string group;
  std::vector<std::string> answers;  // as in Result
  Properties properties = Properties::Soak;
  bool worth_timing = false;      // a model's plain layer, as a server would run it
  bool follows_previous = false;  // in a sequence, so that both go to one shard
  bool resizable = false;         // the user did not give its sizes, so they may be rounded up for a backend
};

struct SelectedCases {
  std::string suite;
  bool ladder = false;
  int64_t ranks = 0;  // of every case; 0: they are not collective
  std::vector<SelectedCase> cases;
  std::vector<std::string> named;  // as in Run
};

// Refuses what is wrong before any case runs.
SelectedCases select_cases(const Selection& selection, Purpose purpose);

// Those of the selection's schemes and numbers of tokens that the case has, as in StoredRun::named.
std::vector<std::string> axes_answered(const Selection& selection, const SelectedCase& selected);

}  // namespace moecheck
