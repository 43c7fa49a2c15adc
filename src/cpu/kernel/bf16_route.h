// The blocked matmul on AVX512-BF16's dot products: a cell is two bf16 values, as they are stored.
// The instruction takes subnormal values for zero, as it does in oneDNN.
#pragma once

#include "cpu/kernel/blocked.h"

namespace castwise::cpu::CASTWISE_ISA {

struct Bf16Route : Bf16Pairs, AddsFloatTotals {
  /// A tile's strips of b take 16 KB of L1.
  static constexpr int64_t kCells = 64;
  static constexpr int64_t kStripVectors = kCells + 1;

  template <int N>
  static CASTWISE_INLINE void add(Words a, const Words (&b)[N], Total (&totals)[N]) {
    CASTWISE_UNROLL
    for (int i = 0; i < N; ++i) totals[i] = dot_bf16_pairs(a, b[i], totals[i]);
  }
};

}  // namespace castwise::cpu::CASTWISE_ISA
