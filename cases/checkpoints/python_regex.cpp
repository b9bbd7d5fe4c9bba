#include "cases/checkpoints/python_regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "reference/core/error.h"

namespace moecheck {
namespace {

// A module's name has under 100 characters, so a useful pattern needs far fewer steps than this.
constexpr uint32_t kMostMatchSteps = 1'000'000;

[[noreturn]] void refuse_regex(std::string_view pattern, std::string_view cause) {
  refuse("the pattern '{}' cannot be matched as Python would: {}", printable(pattern), printable(cause));
}

std::string pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// Whether `rest` starts with syntax that PCRE2 takes, and that Python refuses or reads in another way.
bool starts_with_foreign_syntax(std::string_view rest) {
  const auto starts_with_any = [&](std::initializer_list<std::string_view> starts) {
    return std::ranges::any_of(starts, [&](std::string_view start) { return rest.starts_with(start); });
  };
  if (static_cast<unsigned char>(rest.front()) > '~') return true;
  if (rest.size() > 1 && rest.front() == '\\') {
    return std::isalnum(static_cast<unsigned char>(rest[1])) != 0 &&
           std::string_view("AbBdDsSwWZ").find(rest[1]) == std::string_view::npos;
  }
  if (rest.starts_with("(?")) return !starts_with_any({"(?:", "(?=", "(?!", "(?<=", "(?<!", "(?P<"});
  // Only PCRE2 10.43 and later take {,n} as Python does, and they also take blanks there, which it does not.
  if (rest.front() == '{')
    return rest.starts_with("{,") || rest.substr(0, rest.find('}')).find_first_of(" \t") != std::string::npos;
  return starts_with_any({"(*", "[[:", ":]]"});
}

}  // namespace

PythonRegex::PythonRegex(std::string pattern) : pattern_(std::move(pattern)) {
  // Python takes a flag only at the start, and "(?i)" is the one that can matter in a name.
  for (size_t at = pattern_.starts_with("(?i)") ? 4 : 0; at < pattern_.size();
       at += pattern_[at] == '\\' ? 2 : 1) {
    const std::string_view rest = std::string_view(pattern_).substr(at);
    if (starts_with_foreign_syntax(rest))
      refuse_regex(pattern_, fmt::format("the syntax at '{:.8}' is not supported", rest));
  }
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern_.data()), pattern_.size(), PCRE2_ANCHORED,
                            &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) refuse_regex(pattern_, pcre2_message(error));
}

bool PythonRegex::matches(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!data || !limits) throw std::bad_alloc();
  pcre2_set_match_limit(limits.get(), kMostMatchSteps);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0, 0,
                                 data.get(), limits.get());
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) refuse_regex(pattern_, pcre2_message(result));
  return result >= 0;
}

}  // namespace moecheck
