#include "harness/nightly/night.h"

#include <fmt/chrono.h>

#include <chrono>

#include "cases/files/about_file.h"
#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kSettingsFormat = 1;
constexpr const char* kSettingsFile = "settings.json";
// It is there only while the summary says green, so that no code reads the summary's words.
constexpr const char* kGreenFile = "green";

std::string night_name() {
  using namespace std::chrono;
  const auto now = system_clock::now();
  return fmt::format("{:%Y-%m-%dT%H%M%S}.{:03}Z", fmt::gmtime(system_clock::to_time_t(now)),
                     duration_cast<milliseconds>(now.time_since_epoch()).count() % 1000);
}

Json json_list(const Words& words) { return Json::array_t(words.begin(), words.end()); }

Words words_in(const Json& list) {
  Words words;
  for (const Json& word : items(list, "a list of words")) {
    if (as<std::string>(word) == nullptr) refuse("a word must be text");
    words.push_back(*as<std::string>(word));
  }
  return words;
}

NightSettings read_settings(const fs::path& file) {
  const Json json = read_json_file(file);
  return about_file(file, [&] {
    const Params scalars = scalar_members(json);
    if (scalars.integer("format") != kSettingsFormat)
      refuse("this moecheck reads only format {}", kSettingsFormat);
    NightSettings settings{scalars.text("program"),
                           scalars.text("folder"),
                           words_in(member(json, "backends")),
                           words_in(member(json, "kinds")),
                           {},
                           scalars.text("label"),
                           scalars.integer("shards"),
                           scalars.flag("on_slurm"),
                           scalars.text("gres")};
    for (const char* command : {"check", "fuzz", "bench", "gate", "sbatch"})
      settings.arguments[command] = words_in(member(member(json, "arguments"), command));
    return settings;
  });
}

}  // namespace

Night Night::begin(const fs::path& history, NightSettings settings) {
  const Night night(history / "nights" / night_name(), std::move(settings));
  create_directories(night.shards());
  create_directories(night.logs());
  night.save_settings();
  night.mark_unfinished();
  fs::remove(history / "latest.new");
  create_directory_symlink(fs::path("nights") / night.name(), history / "latest.new");
  fs::rename(history / "latest.new", history / "latest");
  return night;
}

Night Night::reopen(const fs::path& folder) {
  if (!exists(folder / kSettingsFile))
    refuse("{} is no night to resume, as it has no {}", folder.string(), kSettingsFile);
  const Night night(canonical(folder), read_settings(folder / kSettingsFile));
  std::error_code error;
  fs::current_path(night.settings_.folder, error);
  if (error) refuse("the night began in {}: {}", night.settings_.folder, error.message());
  return night;
}

void Night::set_gate_arguments(Words arguments) {
  settings_.arguments["gate"] = std::move(arguments);
  save_settings();
}

void Night::save_settings() const {
  Json json = json_of({{"format", kSettingsFormat},
                       {"program", settings_.program},
                       {"folder", settings_.folder},
                       {"label", settings_.label},
                       {"shards", settings_.shards},
                       {"on_slurm", settings_.on_slurm},
                       {"gres", settings_.gres}});
  json["backends"] = json_list(settings_.backends);
  json["kinds"] = json_list(settings_.kinds);
  for (const auto& [command, words] : settings_.arguments) json["arguments"][command] = json_list(words);
  write_file_atomically(folder_ / kSettingsFile, to_json_text(json) + "\n");
}

void Night::mark_unfinished() const {
  for (const std::string& kind : settings_.kinds) fs::remove(gate_summary(kind));
  write_summary(false, {"The night did not finish."});
}

void Night::write_summary(bool green, const Words& lines) const {
  std::string text =
      fmt::format("# Night {}: {}\n{}", name(), green ? "green" : "RED", lines.empty() ? "" : "\n");
  for (const std::string& line : lines) text += "- " + line + "\n";
  for (const std::string& kind : settings_.kinds) {
    if (exists(gate_summary(kind)))
      text += fmt::format("\n## {}\n\n{}", kind, read_text_file(gate_summary(kind)));
  }
  fs::remove(folder_ / kGreenFile);
  write_file_atomically(folder_ / "summary.md", text);
  if (green) write_file_atomically(folder_ / kGreenFile, "");
}

bool Night::is_green() const { return exists(folder_ / kGreenFile); }

Words split_words(const std::string& text) {
  Words words;
  bool in_word = false;
  char quote = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quote == 0 && std::string_view(" \t\r\n").find(c) != std::string_view::npos) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    if (quote == 0 && (c == '\'' || c == '"')) {
      quote = c;
    } else if (c == quote) {
      quote = 0;
    } else {
      words.back() += quote == 0 && c == '\\' && i + 1 < text.size() ? text[++i] : c;
    }
  }
  if (quote != 0) refuse("a quote is not closed in: {}", text);
  return words;
}

}  // namespace moecheck
