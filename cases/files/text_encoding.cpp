#include "cases/files/text_encoding.h"

#include <cstdint>

#include "reference/core/error.h"

namespace moecheck {
namespace {

void append_utf8(std::string& text, uint32_t point) {
  if (point < 0x80) {
    text += static_cast<char>(point);
    return;
  }
  const int trailing = 1 + (point >= 0x800 ? 1 : 0) + (point >= 0x10000 ? 1 : 0);
  text += static_cast<char>((0xFF80 >> trailing) | (point >> (6 * trailing)));
  for (int i = trailing - 1; i >= 0; --i) text += static_cast<char>(0x80 | ((point >> (6 * i)) & 0x3F));
}

std::string utf16_to_utf8(std::string_view bytes, bool big_endian) {
  if (bytes.size() % 2 != 0) refuse("its UTF-16 text ends in the middle of a character");
  const auto unit = [&](size_t at) -> uint32_t {
    const auto first = static_cast<uint8_t>(bytes[at]);
    const auto second = static_cast<uint8_t>(bytes[at + 1]);
    return big_endian ? (first << 8) | second : (second << 8) | first;
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    uint32_t point = unit(at);
    if ((point & 0xF800) == 0xD800) {
      at += 2;
      if (point >= 0xDC00 || at == bytes.size() || (unit(at) & 0xFC00) != 0xDC00) {
        refuse("its UTF-16 text holds half of a surrogate pair; save it as UTF-8");
      }
      point = 0x10000 + ((point & 0x3FF) << 10) + (unit(at) & 0x3FF);
    }
    append_utf8(text, point);
  }
  return text;
}

std::string to_utf8(std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return std::string(bytes.substr(3));
  if (bytes.starts_with("\xFF\xFE")) return utf16_to_utf8(bytes.substr(2), false);
  if (bytes.starts_with("\xFE\xFF")) return utf16_to_utf8(bytes.substr(2), true);
  // Without a mark, UTF-16 shows in the zero byte of its first character, which in our files is ASCII.
  if (bytes.size() >= 2 && (bytes[0] == '\0') != (bytes[1] == '\0')) {
    return utf16_to_utf8(bytes, bytes[0] == '\0');
  }
  return std::string(bytes);
}

}  // namespace

std::string normalize_text(std::string_view bytes) {
  std::string text = to_utf8(bytes);
  size_t kept = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool is_return = text[at] == '\r';
    if (is_return && text[at + 1] == '\n') continue;
    text[kept++] = is_return ? '\n' : text[at];
  }
  text.resize(kept);
  return text;
}

std::string printable(std::string_view text, size_t longest) {
  std::string shown(text.substr(0, longest));
  for (char& letter : shown) {
    if (static_cast<uint8_t>(letter) < 0x20 || letter == 0x7F) letter = '?';
  }
  return text.size() > longest ? shown + "..." : shown;
}

}  // namespace moecheck
