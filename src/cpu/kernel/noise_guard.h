// Finds the rows and columns of an int16 product that quantising may have harmed.
//
// A dithered value errs with a variance of at most step^2 / 4. So in one block, an output's noise
// has a variance of at most (a.step^2 * b.energy + a.energy * b.step^2) / 4, which sums over a
// whole row or column without visiting it. That is compared with the error of rounding the outputs
// themselves to bf16.
#pragma once

#include "cpu/kernel/quantize.h"
#include "cpu/kernel/reader.h"
#include "cpu/runtime.h"

namespace castwise::cpu::CASTWISE_ISA {

/// The statistics of one operand, block by block.
struct OperandStats {
  StripStats* strips;
  int64_t lines;

  int64_t strip_count() const { return ceil_div(lines, kLanes); }
  StripStats& at(int64_t block, int64_t strip) const {
    return strips[block * strip_count() + strip];
  }
};

/// Noise may be half of the rounding error, which makes the total 1.12 times as large.
constexpr double kToleratedVariance = 0.25;
/// Rounding a value in [2^e, 2^(e+1)) to bf16 has a variance of this times 4^e.
constexpr double kRoundingVariance = 0x1p-14 / 12;

/// For each row and column of the row-major `out`, the sum of 4^e over its values.
template <class Reader>
void sum_binades(const Matrix& out, int64_t rows, int64_t cols, float* of_rows, float* of_cols) {
  // The bands depend on the shape alone, so the sums are the same on any number of threads.
  const int64_t band_rows = round_up(ceil_div(rows, 32), 32);
  const int64_t bands = ceil_div(rows, band_rows);
  const int64_t width = round_up(cols, kLanes);
  const Scratch scratch(bands * width * size_of(Element::kFp32));
  auto* band_sums = scratch.as<float>();
  parallel(bands, band_rows * cols * 8, [&](int64_t begin, int64_t end) {
    std::memset(band_sums + begin * width, 0, (end - begin) * width * sizeof(float));
    for (int64_t row = begin * band_rows; row < lesser(end * band_rows, rows); ++row) {
      const auto* values = static_cast<const typename Reader::Stored*>(out.from(row, 0).data);
      float* sums = band_sums + row / band_rows * width;
      const int64_t stride = out.col_stride;
      Floats total{};
      for (int64_t col = 0; col < cols; col += kLanes) {
        const Floats value = read_some<Reader>(values + col * stride, stride, cols - col);
        const auto binade = bits_as<Floats>(bits_as<Words>(value) & 0x7F800000);
        total += binade * binade;
        store(sums + col, load<Floats>(sums + col) + binade * binade);
      }
      of_rows[row] = sum_of_lanes(total);
    }
  });
  for (int64_t col = 0; col < width; col += kLanes) {
    Floats total{};
    for (int64_t band = 0; band < bands; ++band) {
      total += load<Floats>(band_sums + band * width + col);
    }
    store(of_cols + col, total);
  }
}

// Products of squares leave fp32's range.
using Doubles [[gnu::vector_size(4 * kLanes)]] = double;
constexpr int kDoubleLanes = kLanes / 2;

CASTWISE_INLINE Doubles half_of(const Floats& value, int64_t half) {
  using HalfFloats [[gnu::vector_size(2 * kLanes)]] = float;
  return __builtin_convertvector(
      load<HalfFloats>(reinterpret_cast<const float*>(&value) + half * kDoubleLanes), Doubles);
}

/// Flags the lines of `own` whose outputs, over all the lines of `other`, are too noisy.
inline void flag_lines(const OperandStats& own, const OperandStats& other, int64_t blocks,
                       double noise_factor, const float* binades, bool* doubtful) {
  struct Totals {
    double squared_steps;
    double energy;
  };
  const Scratch scratch(blocks * int64_t{sizeof(Totals)});
  auto* totals = scratch.as<Totals>();
  for (int64_t block = 0; block < blocks; ++block) {
    Doubles squared_steps{};
    Doubles energy{};
    for (int64_t i = 0; i < 2 * other.strip_count(); ++i) {
      const Doubles step = half_of(other.at(block, i / 2).step, i % 2);
      squared_steps += step * step;
      // The second term covers noise times noise, and squares that underflowed.
      energy += half_of(other.at(block, i / 2).energy, i % 2) + 128 * step * step;
    }
    totals[block] = {};
    for (int lane = 0; lane < kDoubleLanes; ++lane) {
      totals[block].squared_steps += squared_steps[lane];
      totals[block].energy += energy[lane];
    }
  }

  for (int64_t i = 0; i * kDoubleLanes < own.lines; ++i) {
    Doubles noise{};
    Doubles energy{};
    Doubles peak{};
    for (int64_t block = 0; block < blocks; ++block) {
      const StripStats& stats = own.at(block, i / 2);
      const Doubles step = half_of(stats.step, i % 2);
      noise += step * step * totals[block].energy +
               half_of(stats.energy, i % 2) * totals[block].squared_steps;
      energy += half_of(stats.energy, i % 2);
      peak = greater(peak, half_of(stats.peak, i % 2));
    }
    for (int64_t lane = 0; lane < lesser(kDoubleLanes, own.lines - i * kDoubleLanes); ++lane) {
      const int64_t line = i * kDoubleLanes + lane;
      // A line with one nonzero selects values, which must come through exactly. An infinite peak
      // passes this test too.
      const bool selects = peak[lane] > 0 && energy[lane] <= peak[lane] * peak[lane];
      const bool quiet =
          binades[line] < __builtin_inff() &&
          noise_factor * noise[lane] <= kToleratedVariance * kRoundingVariance * binades[line];
      doubtful[line] = selects || !quiet;
    }
  }
}

inline void flag_noisy_lines(const Product& product, const OperandStats& a, const OperandStats& b,
                             int64_t blocks, bool* doubtful_rows, bool* doubtful_cols) {
  const Scratch of_rows(round_up(product.m, kLanes) * size_of(Element::kFp32));
  const Scratch of_cols(round_up(product.n, kLanes) * size_of(Element::kFp32));
  with_reader<Element::kBf16>(product.out.element, [&]<class Reader>(Reader) {
    if (product.out.col_stride == 1) {
      sum_binades<Reader>(product.out, product.m, product.n, of_rows.as<float>(),
                          of_cols.as<float>());
    } else {
      sum_binades<Reader>(product.out.transposed(), product.n, product.m, of_cols.as<float>(),
                          of_rows.as<float>());
    }
  });
  // The dither stops 2^-9 short of half a step. That bias can add up along the depth, and at a
  // depth of 2^16 it may match the noise.
  const double alpha = product.alpha;
  const double factor = alpha * alpha / 4 * (1 + static_cast<double>(product.k) * 0x1p-16);
  flag_lines(a, b, blocks, factor, of_rows.as<float>(), doubtful_rows);
  flag_lines(b, a, blocks, factor, of_cols.as<float>(), doubtful_cols);
}

}  // namespace castwise::cpu::CASTWISE_ISA
