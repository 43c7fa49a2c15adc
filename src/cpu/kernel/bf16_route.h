// The blocked matmul on AVX512-BF16's dot products: a cell is two bf16 values, as they are stored.
// The instruction takes subnormal values for zero, as it does in oneDNN.
#pragma once

#include "cpu/kernel/blocked.h"

namespace castwise::cpu::CASTWISE_ISA {

struct Bf16Route : Bf16Pairs, AddsFloatTotals {
  /// A tile's strips of b take 16 KB of L1.
  static constexpr int64_t kCells = 64;
  static constexpr int64_t kStripVectors = kCells + 1;

  static CASTWISE_INLINE Total add(Words a, Words b, Total total) {
    return dot_bf16_pairs(a, b, total);
  }
};

}  // namespace castwise::cpu::CASTWISE_ISA
