#include "cases/covering.h"

#include <algorithm>
#include <array>
#include <set>

#include "reference/core/error.h"

namespace moecheck {
namespace {

// An index into each axis.
using CoverRow = std::vector<size_t>;
// An axis and its value, and a later axis and its value.
using ValuePair = std::array<size_t, 4>;

class CoverBuilder {
 public:
  explicit CoverBuilder(const Cover& cover) : cover_(cover), axes_(cover.axes.size()) {}

  std::vector<CaseLine> build() && {
    add_lone_values();
    for (size_t main = 0; main < values(0); ++main) {
      CoverRow row(axes_);
      row[0] = main;
      if (!line_of(row)) refuse("no line can have '{}': {}", printable(cover_.axes[0][main]), last_error_);
    }
    for (size_t first = 1; first < axes_; ++first) {
      for (size_t second = first + 1; second < axes_; ++second) add_pairs(first, second);
    }
    // Neighbours then share a scheme, and often their weights.
    std::ranges::stable_sort(rows_, {}, [](const auto& row) { return row.first.front(); });
    std::vector<CaseLine> lines;
    lines.reserve(rows_.size());
    for (auto& [row, line] : rows_) lines.push_back(std::move(line));
    return lines;
  }

 private:
  size_t values(size_t axis) const { return cover_.axes[axis].size(); }

  // Throws InputError where the values do not go together.
  CaseLine compose(const CoverRow& row, const std::string& data) const {
    std::vector<std::string> parts{data.empty() ? "" : "data=" + data, cover_.base};
    for (size_t axis = 0; axis < axes_; ++axis) parts.push_back(cover_.axes[axis][row[axis]]);
    CaseLine line = compose_case_line(parts);
    for (size_t axis = 1; axis + 1 < axes_; ++axis) {
      const std::string& words = cover_.axes[axis][row[axis]];
      if (row[axis] > 0 && !has_words(line, words)) refuse("another axis overrides '{}'", words);
    }
    return line;
  }

  std::optional<CaseLine> line_of(const CoverRow& row) {
    for (const std::string& data : cover_.data.empty() ? std::vector<std::string>(1) : cover_.data) {
      try {
        return compose(row, data);
      } catch (const InputError& error) {
        last_error_ = error.what();
      }
    }
    return std::nullopt;
  }

  std::vector<ValuePair> pairs_of(const CoverRow& row) const {
    std::vector<ValuePair> pairs;
    for (size_t first = 0; first < axes_; ++first) {
      for (size_t second = first + 1; second < axes_; ++second)
        pairs.push_back({first, row[first], second, row[second]});
    }
    return pairs;
  }

  int64_t new_pairs(const CoverRow& row) const {
    return std::ranges::count_if(pairs_of(row),
                                 [&](const ValuePair& pair) { return !covered_.contains(pair); });
  }

  bool add(const CoverRow& row) {
    std::optional<CaseLine> line = line_of(row);
    if (!line) return false;
    for (const ValuePair& pair : pairs_of(row)) covered_.insert(pair);
    rows_.emplace_back(row, std::move(*line));
    return true;
  }

  void add_lone_values() {
    for (size_t axis = axes_ - 1; axis > 0; --axis) {
      for (size_t value = axis + 1 == axes_ ? 0 : 1; value < values(axis); ++value) {
        bool fits = false;
        for (size_t main = 0; main < values(0); ++main) {
          CoverRow row(axes_);
          row[0] = main;
          row[axis] = value;
          fits |= add(row);
        }
        if (!fits) refuse("no line can have '{}': {}", printable(cover_.axes[axis][value]), last_error_);
      }
    }
  }

  // Gives each free axis the value that brings most new pairs, of those that make a line.
  void fill(CoverRow& row) {
    for (size_t axis = 1; axis < axes_; ++axis) {
      if (row[axis] > 0) continue;
      CoverRow trial = row;
      for (trial[axis] = 1; trial[axis] < values(axis); ++trial[axis]) {
        if (new_pairs(trial) > new_pairs(row) && line_of(trial)) row = trial;
      }
    }
  }

  // The values of the first axis take turns.
  void add_pair(CoverRow row) {
    for (size_t attempt = 0; attempt < values(0); ++attempt) {
      row[0] = turn_++ % values(0);
      if (!line_of(row)) continue;
      fill(row);
      add(row);
      return;
    }
  }

  void add_pairs(size_t first, size_t second) {
    CoverRow row(axes_);
    for (row[first] = 1; row[first] < values(first); ++row[first]) {
      for (row[second] = 1; row[second] < values(second); ++row[second]) {
        if (!covered_.contains({first, row[first], second, row[second]})) add_pair(row);
      }
    }
  }

  const Cover& cover_;
  size_t axes_;
  std::vector<std::pair<CoverRow, CaseLine>> rows_;
  std::set<ValuePair> covered_;
  size_t turn_ = 0;
  std::string last_error_;
};

}  // namespace

std::vector<CaseLine> covering_lines(const Cover& cover) { return CoverBuilder(cover).build(); }

bool has_words(const CaseLine& line, const std::string& words) {
  try {
    return compose_case_line(std::array{to_string(line), words}) == line;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace moecheck
