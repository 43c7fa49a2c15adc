// The blocked matmul in int16 arithmetic, which x86 does twice as fast as fp32: a cell is two
// quantised bf16 values, and each block's exact int32 total is scaled into the fp32 sum.
#pragma once

#include "cpu/kernel/blocked.h"
#include "cpu/kernel/noise_guard.h"

namespace castwise::cpu::CASTWISE_ISA {

struct Int16Route : Bf16Pairs {
  /// Scaling a total costs 2% at this length. Twice the length would double the noise's variance.
  static constexpr int64_t kCells = 64;
  using Total = Words;

  struct Operand {
    const float* dither;
    OperandStats stats;
  };
  Operand a;
  Operand b;

  void seal(Side side, Words* strip, int64_t line, int64_t at, int64_t cells,
            bool first_time) const {
    const Operand& operand = side == Side::kA ? a : b;
    const StripStats stats = quantize_strip(strip, cells, operand.dither + at);
    strip[kCells] = bits_as<Words>(stats.step);
    if (first_time) operand.stats.at(at / (kCells * kCellDepth), line / kLanes) = stats;
  }

  static CASTWISE_INLINE Total add(Words a, Words b, Total total) { return dot_pairs(a, b, total); }

  static CASTWISE_INLINE Floats add_to_sum(Total total, Floats a_step, Floats b_step, Floats sum) {
    return multiply_add(__builtin_convertvector(bits_as<Ints>(total), Floats), a_step * b_step,
                        sum);
  }
};

inline void int16_route(const Product& product, bool* doubtful_rows, bool* doubtful_cols) {
  const int64_t blocks = ceil_div(product.k, kBlockDepth<Int16Route>);
  const int64_t depth = round_up(product.k, Int16Route::kCellDepth);
  const Scratch dither(2 * depth * size_of(Element::kFp32));
  fill_dither(dither.as<float>(), depth, 0);
  fill_dither(dither.as<float>() + depth, depth, 1);

  const int64_t a_strips = blocks * ceil_div(product.m, kLanes);
  const int64_t b_strips = blocks * ceil_div(product.n, kLanes);
  const Scratch stats((a_strips + b_strips) * int64_t{sizeof(StripStats)});
  const Int16Route route{
      {},
      {dither.as<float>(), {stats.as<StripStats>(), product.m}},
      {dither.as<float>() + depth, {stats.as<StripStats>() + a_strips, product.n}}};

  Blocked(product, route).run();
  flag_noisy_lines(product, route.a.stats, route.b.stats, blocks, doubtful_rows, doubtful_cols);
}

}  // namespace castwise::cpu::CASTWISE_ISA
