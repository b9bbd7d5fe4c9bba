// The formulas that profiles hold, such as "g*rcp(1+ex2(-a*log2e))". docs/profiles.md lists the functions.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace moecheck {

struct Primitive;

// Every operator is one IEEE fp32 operation, in the order in which it is written.
class Expression {
 public:
  // `variables` has their names, with commas. The result lives as long as the program, and equal arguments
  // give the same object. Refuses text that is no formula of those variables.
  static const Expression& parse(std::string_view text, std::string_view variables);

  const std::string& text() const { return text_; }  // without white space
  bool uses(size_t variable) const;

  // Each variable that is used has as many values as `results`, which overlaps none of them.
  void evaluate(std::initializer_list<std::span<const float>> variables, std::span<float> results) const;
  // Evaluates one set of variables. This is the scalar twin of the vectorized form.
  float operator()(std::initializer_list<float> variables) const;

 private:
  class Parser;

  // Pushes a number or a variable, or replaces its arguments on the stack by a function's result.
  struct Instruction {
    const Primitive* function = nullptr;
    int variable = -1;
    float number = 0;
  };

  std::string text_;
  std::vector<Instruction> program_;
};

}  // namespace moecheck
