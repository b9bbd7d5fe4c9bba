#include "harness/cli/side_names.h"

#include <algorithm>
#include <numeric>

#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reports/gate/names.h"

namespace moecheck {
namespace {

constexpr std::string_view kBestOfOthers = "best";
constexpr size_t kShortestCommit = 7;

bool is_commit_hash(std::string_view text) {
  return text.size() >= kShortestCommit &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// Either hash may be cut short, and `git describe` ends with one, as in "v1.2-5-g1a2b3c4".
bool is_same_commit(const std::string& typed, const std::string& label) {
  const std::string wanted = folded_name(typed);
  const size_t mark = label.rfind("-g");
  const std::string hash = folded_name(mark == std::string::npos ? label : label.substr(mark + 2));
  return is_commit_hash(wanted) && is_commit_hash(hash) &&
         (hash.starts_with(wanted) || wanted.starts_with(hash));
}

// Backends, tactics and labels are free text, so a side is looked up among them and not parsed blindly.
class SideNames {
 public:
  explicit SideNames(const std::vector<StoredRun>& runs) : runs_(runs) {
    for (const StoredRun& run : runs) {
      if (!run.label.empty()) labels_.insert(run.label);
      for (const Result& result : run.results) {
        kernels_.try_emplace(result.backend, KernelName{result.backend});
        kernels_.try_emplace(result.backend + "/" + result.tactic, KernelName{result.backend, result.tactic});
      }
    }
  }

  // "best" comes back as an inverted choice of nothing, since only the other side can complete it.
  NamedSide find(const std::string& text) const {
    std::vector<size_t> all(runs_.size());
    std::iota(all.begin(), all.end(), 0);
    if (const auto choice = find_kernels(text)) return {*choice, all};
    if (const auto label = find_label(text)) return {{}, runs_labelled(*label)};
    for (size_t at = text.find('@'); at != std::string::npos; at = text.find('@', at + 1)) {
      const auto choice = at == 0 ? KernelChoice() : find_kernels(text.substr(0, at));
      if (!choice) continue;
      const std::string typed = text.substr(at + 1);
      if (const auto label = find_label(typed)) return {*choice, runs_labelled(*label)};
      if (labels_.empty()) refuse("none of those runs has a label; --label gives a run one");
      refuse_unknown("label", typed, {labels_.begin(), labels_.end()});
    }
    std::vector<std::string> names{std::string(kBestOfOthers)};
    for (const auto& [name, kernel] : kernels_) names.push_back(name);
    names.insert(names.end(), labels_.begin(), labels_.end());
    refuse_unknown("backend, tactic or label", text, names);
  }

 private:
  std::optional<KernelName> find_kernel(const std::string& text) const {
    if (kernels_.contains(text)) return kernels_.at(text);
    const auto found =
        std::ranges::find_if(kernels_, [&](const auto& entry) { return same_name(entry.first, text); });
    return found == kernels_.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<KernelChoice> find_kernels(const std::string& text) const {
    if (const auto kernel = find_kernel(text)) return KernelChoice{{*kernel}};
    if (same_name(text, kBestOfOthers)) return KernelChoice{.inverted = true};
    KernelChoice choice;
    for (const std::string& item : split_list(text)) {
      const auto kernel = find_kernel(item);
      if (!kernel) return std::nullopt;
      choice.kernels.push_back(*kernel);
    }
    return choice.kernels.empty() ? std::nullopt : std::optional(choice);
  }

  std::optional<std::string> find_label(const std::string& text) const {
    if (labels_.contains(text)) return text;
    std::vector<std::string> fitting;
    std::ranges::copy_if(labels_, std::back_inserter(fitting), [&](const std::string& label) {
      return same_name(label, text) || is_same_commit(text, label);
    });
    if (fitting.size() > 1)
      refuse("'{}' fits several labels: {}", printable(text), printable(join(fitting, ", ")));
    return fitting.empty() ? std::nullopt : std::optional(fitting.front());
  }

  std::vector<size_t> runs_labelled(const std::string& label) const {
    std::vector<size_t> indices;
    for (size_t i = 0; i < runs_.size(); ++i) {
      if (runs_[i].label == label) indices.push_back(i);
    }
    return indices;
  }

  const std::vector<StoredRun>& runs_;
  std::map<std::string, KernelName> kernels_;
  std::set<std::string> labels_;
};

void complete_from_other_side(KernelChoice& choice, const KernelChoice& other) {
  if (!choice.kernels.empty()) return;
  if (choice.inverted && other.kernels.empty())
    refuse("'best' is the best of the other backends, so the other side must name a backend");
  choice = choice.inverted ? other_backends(other) : other;
}

}  // namespace

std::array<NamedSide, 2> sides_named(const std::string& a, const std::string& b,
                                     const std::vector<StoredRun>& runs) {
  const SideNames names(runs);
  std::array sides{names.find(a), names.find(b)};
  const KernelChoice as_typed = sides[0].choice;
  complete_from_other_side(sides[0].choice, sides[1].choice);
  complete_from_other_side(sides[1].choice, as_typed);
  return sides;
}

}  // namespace moecheck
