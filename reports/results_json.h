// results.json
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "reports/result.h"

namespace moecheck {

class ResultsError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline constexpr int64_t kMostResultValues = 20'000'000;  // a result has about thirty, besides its samples
bool has_too_many_values(std::string_view text);

std::string results_json(const StoredRun& run);
// Throws ResultsError, naming the cause. Keys that it does not know are passed over.
StoredRun parse_results(std::string_view text);

// One result, on one line.
std::string result_json(const Result& result);
Result parse_result(std::string_view text);

}  // namespace moecheck
