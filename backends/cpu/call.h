// Reading a call of the ABI.
#pragma once

#include <moecheck/backend.h>

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "numbers.h"

namespace cpu_backend {

// Reported as MOECHECK_UNSUPPORTED; any other exception is an error.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Call = moecheck_call;

const DLTensor& required_input(const Call& call, const std::string& name);
const DLTensor& required_output(const Call& call, const char* name);

// The position of a text parameter's value among `names`. The first is the default.
int choice(const Call& call, const char* key, std::initializer_list<std::string_view> names);
// A parameter that names f32, bf16 or fp16.
Type float_parameter(const Call& call, const char* key, Type fallback);

int64_t element_count(const DLTensor& tensor);
Type float_type(const DLTensor& tensor);
// Row `row` of a floating-point matrix whose rows may be padded.
void load_row(const DLTensor& matrix, int64_t row, std::span<float> values);
// Returns all the values of a vector or matrix, without padding, or none if it is absent.
std::vector<float> load_all(const DLTensor* tensor);
// An element of a vector or matrix of int32 or int64.
int64_t load_integer(const DLTensor& tensor, int64_t row, int64_t column = 0);
// Stores into a contiguous floating-point output, if it is wanted.
void store_values(const DLTensor* output, int64_t first, std::span<const float> values);

// Contiguous rows of fp32 values.
struct Rows {
  Rows(int64_t row_count, int64_t row_width)
      : count(row_count), width(row_width), values(static_cast<size_t>(count * width)) {}
  std::span<float> operator[](int64_t row) { return std::span(values).subspan(row * width, width); }
  std::span<const float> operator[](int64_t row) const {
    return std::span(values).subspan(row * width, width);
  }

  int64_t count;
  int64_t width;
  std::vector<float> values;
};

Rows load_rows(const DLTensor& matrix);

constexpr int64_t blocks_in(int64_t count, int64_t block) { return (count + block - 1) / block; }

}  // namespace cpu_backend
