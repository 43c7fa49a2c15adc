// A product with its own memory, and its exact answer.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include "cpu/matmul.h"

namespace castwise::cpu::test {

using Random = std::mt19937;
using Fill = std::function<float(int64_t row, int64_t col)>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Layout : uint8_t { kRows, kColumns, kPaddedRows, kScattered, kOneRow, kOneColumn };

inline float rounded(float value, Element precision) {
  return precision == Element::kBf16 ? float{c10::BFloat16(value)} : float{c10::Half(value)};
}

inline Fill gaussian(Random& random) {
  return [&random](int64_t, int64_t) { return std::normal_distribution<float>()(random); };
}

/// The gaps between its elements hold NaN, so that a stray read or write shows.
class Buffer {
 public:
  Buffer(int64_t rows, int64_t cols, Element element, Layout layout, const Fill& fill)
      : element_(element) {
    const std::pair<int64_t, int64_t> strides[]{{cols, 1},         {1, rows}, {cols + 3, 1},
                                                {2, 2 * rows + 1}, {0, 1},    {1, 0}};
    std::tie(row_stride_, col_stride_) = strides[static_cast<int>(layout)];
    bytes_.assign((offset(rows - 1, cols - 1) + 1) * size_of(element), 0xFF);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) set(row, col, fill(row, col));
    }
  }

  float at(int64_t row, int64_t col) const {
    const uint8_t* source = &bytes_[offset(row, col) * size_of(element_)];
    if (element_ == Element::kFp32) return read<float>(source);
    return element_ == Element::kBf16 ? float{read<c10::BFloat16>(source)}
                                      : float{read<c10::Half>(source)};
  }

  void set(int64_t row, int64_t col, float value) {
    uint8_t* target = &bytes_[offset(row, col) * size_of(element_)];
    const uint16_t half = element_ == Element::kBf16 ? c10::BFloat16(value).x : c10::Half(value).x;
    const void* source = element_ == Element::kFp32 ? static_cast<const void*>(&value) : &half;
    std::memcpy(target, source, size_of(element_));
  }

  Matrix matrix() { return {bytes_.data(), element_, row_stride_, col_stride_, 0, zeros_are_mask}; }
  const std::vector<uint8_t>& bytes() const { return bytes_; }

  bool zeros_are_mask = true;

 private:
  template <class T>
  static T read(const uint8_t* source) {
    T value;
    std::memcpy(&value, source, sizeof(T));
    return value;
  }

  int64_t offset(int64_t row, int64_t col) const { return row * row_stride_ + col * col_stride_; }

  Element element_;
  int64_t row_stride_ = 0;
  int64_t col_stride_ = 0;
  std::vector<uint8_t> bytes_;
};

struct Exact {
  double value;
  double magnitude;  // The sum of the terms' magnitudes, which bounds the error of fp32 sums.
};

struct Problem {
  Element precision;
  int64_t m, n, k;
  Buffer a, b, addend, out;
  float alpha = 1;
  float beta = 0;
  bool is_gradient = false;

  void run(const Kernels& kernels) {
    matmul({precision, m, n, k, a.matrix(), b.matrix(), addend.matrix(), out.matrix(), alpha, beta,
            false, is_gradient},
           {}, kernels);
  }

  /// Row-major.
  std::vector<Exact> exact() const {
    std::vector<double> b_values(k * n);
    for (int64_t i = 0; i < k * n; ++i) b_values[i] = rounded(b.at(i / n, i % n), precision);
    std::vector<Exact> sums(m * n, {0, 0});
    const auto add = [](Exact& sum, double term) {
      sum = {sum.value + term, sum.magnitude + std::abs(term)};
    };
    for (int64_t row = 0; row < m; ++row) {
      for (int64_t i = 0; i < k; ++i) {
        const double factor = double{alpha} * rounded(a.at(row, i), precision);
        for (int64_t col = 0; col < n; ++col)
          add(sums[row * n + col], factor * b_values[i * n + col]);
      }
      for (int64_t col = 0; col < n && beta != 0; ++col) {
        add(sums[row * n + col], double{beta} * rounded(addend.at(row, col), precision));
      }
    }
    return sums;
  }
};

inline Problem plain_problem(Element precision, int64_t m, int64_t n, int64_t k, const Fill& a,
                             const Fill& b, Layout b_layout = Layout::kColumns) {
  const auto nan = [](int64_t, int64_t) { return kNan; };
  return {precision,
          m,
          n,
          k,
          {m, k, precision, Layout::kRows, a},
          {k, n, precision, b_layout, b},
          {m, n, precision, Layout::kRows, nan},
          {m, n, precision, Layout::kRows, nan}};
}

/// A fixture that runs once for each instruction set that this machine has.
class EachBuild : public testing::TestWithParam<const Kernels*> {
 protected:
  const Kernels& kernels() const { return *GetParam(); }

  Random random_{20240229};
};

inline std::string build_name(const testing::TestParamInfo<const Kernels*>& info) {
  return info.param->name;
}

}  // namespace castwise::cpu::test

namespace castwise::cpu {

// NOLINTNEXTLINE(readability-identifier-naming): GoogleTest looks for this name.
inline void PrintTo(const Kernels* kernels, std::ostream* stream) { *stream << kernels->name; }

}  // namespace castwise::cpu
