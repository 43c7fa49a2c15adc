// A matrix product as the kernels see it: pointers and strides, no tensors.
//
// Code for every instruction set includes this header, so its functions are always inlined: the
// linker could otherwise hand generic code a copy that was compiled for AVX-512.
#pragma once

#include <cstdint>

#include "format/coded.h"

#define CASTWISE_INLINE inline __attribute__((always_inline))

namespace castwise::cpu {

enum class Element : uint8_t { kBf16, kFp16, kFp32, kFourBit };

/// In whole bytes.
CASTWISE_INLINE constexpr int64_t size_of(Element element) {
  if (element == Element::kFourBit) return 0;
  return element == Element::kFp32 ? 4 : 2;
}

CASTWISE_INLINE constexpr int64_t ceil_div(int64_t value, int64_t unit) {
  return (value + unit - 1) / unit;
}

CASTWISE_INLINE constexpr int64_t round_up(int64_t value, int64_t unit) {
  return ceil_div(value, unit) * unit;
}

/// Strides count elements, and may be zero. The data of a 4-bit matrix is a format::Coded, in which
/// it starts at element `origin`; one of its strides is 1.
struct Matrix {
  void* data = nullptr;
  Element element = Element::kFp32;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  int64_t origin = 0;
  /// For `a` and `b`: whether a zero must hide the value that it multiplies from every bit of the
  /// result, as the zeros of a causal matrix do. Those of a ReLU before a weight need not.
  bool zeros_are_mask = true;

  CASTWISE_INLINE const format::Coded& coded() const {
    return *static_cast<const format::Coded*>(data);
  }
  CASTWISE_INLINE Matrix advanced(int64_t elements) const {
    return {static_cast<char*>(data) + elements * size_of(element),
            element,
            row_stride,
            col_stride,
            origin + elements,
            zeros_are_mask};
  }
  CASTWISE_INLINE Matrix from(int64_t row, int64_t col) const {
    return advanced(row * row_stride + col * col_stride);
  }
  CASTWISE_INLINE Matrix transposed() const {
    return {data, element, col_stride, row_stride, origin, zeros_are_mask};
  }
};

/// out = alpha * a @ b + beta * addend, summed in fp32 and rounded once.
///
/// Each matrix has the type `precision`, or is fp32 and holds values that are rounded to it as they
/// are read or written, which gives the same bits as a cast. So may a 4-bit `a` or `b`. `addend` is
/// not read when beta is 0. No input overlaps `out`, and m, n and k are at least 1.
struct Product {
  Element precision = Element::kBf16;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix a;
  Matrix b;
  Matrix addend;
  Matrix out;
  float alpha = 1;
  float beta = 0;
  /// Whether `addend` and `out` are fp32 parts of a longer sum. They are then not rounded, and may
  /// be the same matrix.
  bool is_partial = false;
  bool is_gradient = false;

  CASTWISE_INLINE Product transposed() const {
    return {precision,
            n,
            m,
            k,
            b.transposed(),
            a.transposed(),
            addend.transposed(),
            out.transposed(),
            alpha,
            beta,
            is_partial,
            is_gradient};
  }
};

}  // namespace castwise::cpu
