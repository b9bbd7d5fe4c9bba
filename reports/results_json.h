// results.json
#pragma once

#include <string>
#include <string_view>

#include "reference/core/error.h"
#include "reports/result.h"

namespace moecheck {

inline constexpr int64_t kMostResultValues = 20'000'000;  // a result has about thirty, besides its samples
bool has_too_many_values(std::string_view text);

std::string results_json(const StoredRun& run);
// Throws InputError, naming the cause. Keys that it does not know are passed over.
StoredRun parse_results(std::string_view text);

// One result, on one line.
std::string result_json(const Result& result);
Result parse_result(std::string_view text);

}  // namespace moecheck
