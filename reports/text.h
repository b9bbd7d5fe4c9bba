// Numbers for people, and text that stays text wherever it is written.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace moecheck {

// GitHub takes comments of 65,536 characters. This leaves room for a few lines of the user's.
inline constexpr size_t kLongestMarkdown = 60'000;

// With '?' for control characters other than newline and tab, and for bytes that are not UTF-8.
std::string plain_text(std::string_view text);
// For HTML, XML and SVG, in content and in quoted attributes.
std::string escape_markup(std::string_view text);
// Plain text, with spaces for newlines and tabs.
std::string on_one_line(std::string_view text);
// For Markdown. Text in a code span mentions nobody and links nowhere.
std::string code_span(std::string_view text);
// One word for a POSIX shell.
std::string shell_word(std::string_view text);
std::string shell_command(const std::vector<std::string>& words);

std::string with_commas(int64_t number);                     // "264,192"
std::string counted(int64_t number, std::string_view noun);  // "1 case", "2 cases"
// 0.62 is "62". A share under 1% keeps one significant digit, so that it does not read as none.
std::string percent_figure(double share);

// Columns padded to their widest cell, two spaces apart.
std::string text_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace moecheck
