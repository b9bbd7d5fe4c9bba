// Covering arrays: few case lines, in which every value of one axis meets every value of each other.
#pragma once

#include <string>
#include <vector>

#include "cases/generate/case_line.h"

namespace moecheck {

// Everything in it is words of a case line.
struct Cover {
  std::string base;
  // Where two give the same key, the later axis stands. The first axis is the one whose values backends take
  // or refuse as a whole. The first value of each other axis must be the plain one, which every backend
  // takes.
  std::vector<std::vector<std::string>> axes;
  // Kinds of data, of which a line that names none gets the first that it can have.
  std::vector<std::string> data;
};

// Each value comes once with each value of the first axis and nothing else, so that a backend which refuses
// one option loses no other. Further lines hold the pairs that are left. A pair is left out only if no line
// can have both. Refuses a value that goes with none of the first axis.
std::vector<CaseLine> covering_lines(const Cover& cover);

// Whether setting these words on the line would change nothing, but for widths that were rounded up.
bool has_words(const CaseLine& line, const std::string& words);

}  // namespace moecheck
