#include "reference/functions/expression.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <mutex>

#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/functions/primitives.h"

namespace moecheck {
namespace {

constexpr size_t kLongestFormula = 1000;
constexpr size_t kMostNesting = 12;
// Each level of nesting holds at most a sum, a product and two arguments.
constexpr size_t kStackDepth = 4 * (kMostNesting + 1);
constexpr size_t kValuesAtOnce = 128;
constexpr float kLog2E = 0x1.715476p0F;

bool is_space(unsigned char letter) { return std::isspace(letter) != 0; }
bool is_in_name(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

}  // namespace

class Expression::Parser {
 public:
  Parser(std::string_view text, std::string_view variables)
      : text_(text), rest_(text), variables_(split_list(variables)) {}

  Expression parse() && {
    if (text_.size() > kLongestFormula) refuse("a formula may have at most {} characters", kLongestFormula);
    sum();
    if (!rest().empty()) expected("an operator");
    result_.text_ = text_;
    std::erase_if(result_.text_, is_space);
    return std::move(result_);
  }

 private:
  std::string_view rest() {
    while (!rest_.empty() && is_space(rest_.front())) rest_.remove_prefix(1);
    return rest_;
  }

  bool take(std::string_view sign) {
    if (!rest().starts_with(sign)) return false;
    rest_.remove_prefix(sign.size());
    return true;
  }

  [[noreturn]] void expected(std::string_view what) {
    if (rest().empty()) refuse("the formula '{}' ends where {} should follow", text_, what);
    refuse("the formula '{}' needs {} before '{}'", text_, what, rest_);
  }

  void apply(std::string_view function) { result_.program_.push_back({&find_primitive(function)}); }

  void chain(void (Parser::*operand)(), std::string_view one, std::string_view other) {
    (this->*operand)();
    for (bool first = take(one); first || take(other); first = take(one)) {
      (this->*operand)();
      apply(first ? one : other);
    }
  }

  void sum() {
    if (++nesting_ > kMostNesting)
      refuse("the formula '{}' is nested more than {} deep", text_, kMostNesting);
    chain(&Parser::product, "+", "-");
    --nesting_;
  }

  void product() { chain(&Parser::factor, "*", "/"); }

  void factor() {
    const bool negated = take("-");
    if (take("(")) {
      sum();
      if (!take(")")) expected("')'");
    } else if (!rest().empty() && std::isalpha(static_cast<unsigned char>(rest_.front())) != 0) {
      named();
    } else {
      number();
    }
    if (negated) apply("negate");
  }

  void number() {
    const auto format = take("0x") ? std::chars_format::hex : std::chars_format::general;
    float value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value, format);
    if (error != std::errc() || !std::isfinite(value)) expected("a variable, a function or a number of fp32");
    rest_.remove_prefix(end - rest_.data());
    if (rest_.starts_with('f')) rest_.remove_prefix(1);  // as it was copied from C
    result_.program_.push_back({.number = value});
  }

  void named() {
    const std::string name(rest_.begin(), std::ranges::find_if_not(rest_, is_in_name));
    rest_.remove_prefix(name.size());
    if (take("(")) return call(find_primitive(name));
    if (name == "log2e") return result_.program_.push_back({.number = kLog2E});
    const auto variable = std::ranges::find(variables_, name);
    if (variable == variables_.end())
      refuse("the formula '{}' has no variable '{}'; it may use {}", text_, name, join(variables_, ", "));
    result_.program_.push_back({.variable = static_cast<int>(variable - variables_.begin())});
  }

  void call(const Primitive& function) {
    for (int argument = 1; argument <= function.arity; ++argument) {
      sum();
      const std::string_view sign = argument < function.arity ? "," : ")";
      if (!take(sign)) expected(fmt::format("the '{}' of {}", sign, function.name));
    }
    result_.program_.push_back({&function});
  }

  std::string_view text_;
  std::string_view rest_;
  std::vector<std::string> variables_;
  size_t nesting_ = 0;
  Expression result_;
};

const Expression& Expression::parse(std::string_view text, std::string_view variables) {
  static std::mutex mutex;
  static std::map<std::pair<std::string, std::string>, Expression> known;
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find({std::string(text), std::string(variables)}); found != known.end())
    return found->second;
  const Expression parsed = Parser(text, variables).parse();
  return known.try_emplace({parsed.text_, std::string(variables)}, parsed).first->second;
}

bool Expression::uses(size_t variable) const {
  return std::ranges::count(program_, static_cast<int>(variable), &Instruction::variable) > 0;
}

void Expression::evaluate(std::initializer_list<std::span<const float>> variables,
                          std::span<float> results) const {
  std::array<float, kStackDepth * kValuesAtOnce> stack;
  for (size_t first = 0; first < results.size(); first += kValuesAtOnce) {
    const size_t count = std::min(kValuesAtOnce, results.size() - first);
    const auto level = [&](size_t depth) { return std::span(stack).subspan(depth * kValuesAtOnce, count); };
    size_t depth = 0;
    for (const Instruction& next : program_) {
      if (next.function != nullptr) {
        depth -= next.function->arity;
        next.function->many(level(depth), kValuesAtOnce);
      } else if (next.variable >= 0) {
        std::ranges::copy(std::data(variables)[next.variable].subspan(first, count), level(depth).begin());
      } else {
        std::ranges::fill(level(depth), next.number);
      }
      ++depth;
    }
    std::ranges::copy(level(0), results.subspan(first).begin());
  }
}

float Expression::operator()(std::initializer_list<float> variables) const {
  std::array<float, kStackDepth> stack{};
  size_t depth = 0;
  for (const Instruction& next : program_) {
    if (next.function != nullptr) {
      depth -= next.function->arity;
      stack[depth] = next.function->scalar(&stack[depth]);
    } else {
      stack[depth] = next.variable >= 0 ? std::data(variables)[next.variable] : next.number;
    }
    ++depth;
  }
  return stack[0];
}

}  // namespace moecheck
