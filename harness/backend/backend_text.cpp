#include "harness/backend/backend_text.h"

#include "reports/text.h"

namespace moecheck {

std::string safe_text(std::string_view text, size_t limit) {
  if (text.size() <= limit) return plain_text(text);
  return plain_text(text.substr(0, limit / 2)) + " [...] " + plain_text(text.substr(text.size() - limit / 2));
}

}  // namespace moecheck
