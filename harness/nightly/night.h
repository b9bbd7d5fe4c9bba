// One night in a history: its folder, its settings and its summary. docs/gate.md is the manual.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace moecheck {

using Words = std::vector<std::string>;

// All that a Slurm task, or --resume, needs to know.
struct NightSettings {
  std::string program;
  std::string folder;  // that the night began in
  Words backends;
  Words kinds;                             // of check, fuzz and bench, in the order in which they run
  std::map<std::string, Words> arguments;  // for each of those, for "gate" and for "sbatch"
  std::string label;
  int64_t shards = 1;
  bool on_slurm = false;
  std::string gres;
};

class Night {
 public:
  // Makes its folder, and makes it the latest.
  static Night begin(const std::filesystem::path& history, NightSettings settings);
  // Also moves this process to the folder that the night began in.
  static Night reopen(const std::filesystem::path& folder);

  const NightSettings& settings() const { return settings_; }
  const Words& arguments(const std::string& command) const { return settings_.arguments.at(command); }
  void set_gate_arguments(Words arguments);

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path history() const { return folder_.parent_path().parent_path(); }
  std::string name() const { return folder_.filename().string(); }
  std::filesystem::path shards() const { return folder_ / "shards"; }
  std::filesystem::path logs() const { return folder_ / "logs"; }
  std::filesystem::path gate_summary(const std::string& kind) const {
    return folder_ / ("gate-" + kind + ".md");
  }

  // Drops what the gates said, and leaves the night red until it is concluded.
  void mark_unfinished() const;
  void write_summary(bool green, const Words& lines) const;
  bool is_green() const;

 private:
  Night(std::filesystem::path folder, NightSettings settings)
      : folder_(std::move(folder)), settings_(std::move(settings)) {}
  void save_settings() const;

  std::filesystem::path folder_;
  NightSettings settings_;
};

// Splits words as a shell does, by its quotes, but expands and runs nothing.
Words split_words(const std::string& text);

}  // namespace moecheck
