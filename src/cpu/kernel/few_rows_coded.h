// A few rows times a 4-bit weight, which goes from its codes to the multiply-adds in registers.
#pragma once

#include "cpu/kernel/decode.h"
#include "cpu/kernel/few_rows.h"

namespace castwise::cpu::CASTWISE_ISA {

/// A vector of weights is one fp32 value a lane.
template <Element Precision>
struct FloatDecoder {
  static constexpr int kElements = kLanes;

  static CASTWISE_INLINE Table table(const Table& values, float scale) {
    return table_of<Precision>(values, scale);
  }
  static CASTWISE_INLINE Floats weights(const Table& table, const uint8_t* packed) {
    return look_up(table, codes_at(packed, kEachLane));
  }
  /// The next elements of a row of a, in the order of the weights.
  static CASTWISE_INLINE Floats arranged(const float* row) {
    return in_lane_order(load<Floats>(row), kEachLane);
  }
  static CASTWISE_INLINE Floats add(Floats a, Floats b, Floats total) {
    return multiply_add(a, b, total);
  }
};

template <Element Precision>
struct Decoder : FloatDecoder<Precision> {};

#if defined(__AVX512BF16__)
/// Two bf16 values a lane. Each quarter of a vector takes another nibble of the same eight words.
template <>
struct Decoder<Element::kBf16> {
  static constexpr int kElements = 2 * kLanes;
  static constexpr auto kEach = std::make_integer_sequence<int, kElements>{};

  static CASTWISE_INLINE Shorts table(const Table& values, float scale) {
    return twice_in_bf16(values.parts[0] * broadcast(scale));
  }
  static CASTWISE_INLINE Floats weights(Shorts table, const uint8_t* packed) {
    constexpr Shorts kShifts = []<int... I>(std::integer_sequence<int, I...>) {
      return Shorts{4 * (I / 8)...};
    }(kEach);
    return bits_as<Floats>(look_up_halves(table, bits_as<Shorts>(four_times(packed)) >> kShifts));
  }
  static CASTWISE_INLINE Floats arranged(const float* row) {
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return bits_as<Floats>(__builtin_shufflevector(load<Shorts>(row), load<Shorts>(row + kLanes),
                                                     2 * (I % 8 * 4 + ((I / 8) ^ 1)) + 1 ...));
    }(kEach);
  }
  static CASTWISE_INLINE Floats add(Floats a, Floats b, Floats total) {
    return dot_bf16_pairs(bits_as<Words>(a), bits_as<Words>(b), total);
  }
};
#endif

/// Without it, GCC loads the value again for each use.
CASTWISE_INLINE Floats in_register(Floats value) {
#if defined(__AVX2__)
  asm("" : "+v"(value));
#endif
  return value;
}

/// Rows that share one decoding. Their totals and the tables fill the registers.
constexpr int kCodedRowsAtOnce = 8;
/// Columns whose totals wait in L1 while the depth is taken in pieces.
constexpr int64_t kCodedCols = 16;

/// Up to kCodedCols columns of b, which lie one after the other.
struct CodedColumns {
  const uint8_t* packed;
  int64_t cols;
  int64_t depth;
  int span_shift;       // No span of a column crosses a block.
  const float* scales;  // Of each span.
  const float* values;
};

/// `a` has a vector of each row in turn, so that one pointer walks them all.
template <class Decoder, int Rows>
void dot_coded_columns(const Floats* a, const CodedColumns b, float* sums) {
  constexpr int kColumns = (kLanes == 16 ? 2 : 1) * (Rows <= 4 ? 2 : 1);
  constexpr int64_t kStep = format::kSmallestBlock;
  constexpr int kPerLane = Decoder::kElements / kLanes;
  const auto values = load<Table>(b.values);
  const int64_t spans = b.depth >> b.span_shift;
  const int64_t span = int64_t{1} << b.span_shift;
  // A piece of a takes 24 KB of L1.
  const int64_t piece = ceil_div(6144 * kPerLane / Rows, span);
  // The next columns arrive in order, as fast as these are read.
  const uint8_t* upcoming = b.packed + kCodedCols * b.depth / 2;

  Floats waiting[kCodedCols][Rows];
  for (int64_t first = 0; first < spans; first += piece) {
    const int64_t last = lesser(first + piece, spans);
    for (int64_t col = 0; col < b.cols; col += kColumns) {
      Floats totals[kColumns][Rows];
      const uint8_t* packed[kColumns];
      const float* scales[kColumns];
      CASTWISE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        packed[c] = b.packed + lesser(col + c, b.cols - 1) * (b.depth / 2);
        scales[c] = b.scales + lesser(col + c, b.cols - 1) * spans;
        CASTWISE_UNROLL
        for (int r = 0; r < Rows; ++r) totals[c][r] = first == 0 ? Floats{} : waiting[col + c][r];
      }
      int64_t byte = first * span / 2;
      const Floats* cells = a + first * span / Decoder::kElements * Rows;
      for (int64_t index = first; index < last; ++index) {
        decltype(Decoder::table(values, 0)) tables[kColumns];
        CASTWISE_UNROLL
        for (int c = 0; c < kColumns; ++c) tables[c] = Decoder::table(values, scales[c][index]);
        for (const int64_t end = byte + span / 2; byte < end; byte += kStep / 2) {
          __builtin_prefetch(upcoming, 0, 2);
          upcoming += kColumns * kStep / 2;
          CASTWISE_UNROLL
          for (int i = 0; i < kStep; i += Decoder::kElements, cells += Rows) {
            Floats weights[kColumns];
            CASTWISE_UNROLL
            for (int c = 0; c < kColumns; ++c) {
              weights[c] = Decoder::weights(tables[c], packed[c] + byte + i / 2);
            }
            CASTWISE_UNROLL
            for (int r = 0; r < Rows; ++r) {
              const Floats cell = in_register(cells[r]);
              CASTWISE_UNROLL
              for (int c = 0; c < kColumns; ++c) {
                totals[c][r] = Decoder::add(cell, weights[c], totals[c][r]);
              }
            }
          }
        }
      }
      CASTWISE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        CASTWISE_UNROLL
        for (int r = 0; r < Rows; ++r) waiting[col + c][r] = totals[c][r];
      }
    }
  }
  for (int64_t col = 0; col < b.cols; ++col) {
    for (int r = 0; r < Rows; ++r) sums[r * kCodedCols + col] = sum_of_lanes(waiting[col][r]);
  }
}

/// The scales of `count` spans, from the one that starts at element `first`.
inline void scales_of_spans(const format::Coded coded, int64_t first, int span_shift, int64_t count,
                            float* __restrict target) {
  const int shift = coded.block_shift - span_shift;
  const int64_t first_span = first >> span_shift;
  for (int64_t i = 0; i < count;) {
    // Within a block of nested scales the multiplier is one number, and the loop vectorises.
    const int64_t block = (first_span + i) >> shift;
    if (shift != 0 || coded.nested_codes == nullptr) {
      target[i++] = coded.scale(block);
      continue;
    }
    const int64_t run = lesser(count - i, format::kNestedBlock - block % format::kNestedBlock);
    const float absmax = coded.absmax[block / format::kNestedBlock];
    for (int64_t j = 0; j < run; ++j) {
      target[i + j] =
          coded.nested_values[coded.nested_codes[block + j]] * absmax + coded.nested_offset;
    }
    i += run;
  }
}

template <Element Precision>
void few_rows_coded(const Product& product) {
  constexpr int kElements = Decoder<Precision>::kElements;
  const int64_t vectors = product.k / kElements;
  const Scratch arranged(product.m * vectors * int64_t{sizeof(Floats)});
  const Scratch wide(product.k * size_of(Element::kFp32));
  for_row_groups<kCodedRowsAtOnce>(product.m, [&]<int Rows>(int64_t first) {
    Floats* group = arranged.as<Floats>() + first * vectors;
    for (int r = 0; r < Rows; ++r) {
      widen_row<Precision>(product.a.from(first + r, 0), product.k, wide.as<float>());
      for (int64_t at = 0; at < vectors; ++at) {
        group[at * Rows + r] = Decoder<Precision>::arranged(wide.as<float>() + at * kElements);
      }
    }
  });

  const format::Coded& coded = product.b.coded();
  const int span_shift = __builtin_ctzll(product.k | (int64_t{1} << coded.block_shift));
  const int64_t spans = product.k >> span_shift;
  const bool scales_are_stored = span_shift == coded.block_shift && coded.nested_codes == nullptr;
  parallel(ceil_div(product.n, kCodedCols), kCodedCols * product.k * (product.m + 2),
           [&](int64_t begin, int64_t end) {
             const Scratch scales(kCodedCols * spans * size_of(Element::kFp32));
             alignas(64) float sums[kCodedRowsAtOnce * kCodedCols] = {};
             for (int64_t col = begin * kCodedCols; col < end * kCodedCols; col += kCodedCols) {
               const int64_t first = col * product.k;
               CodedColumns b{coded.packed + first / 2,
                              lesser(kCodedCols, product.n - col),
                              product.k,
                              span_shift,
                              scales.as<float>(),
                              coded.values};
               if (scales_are_stored) {
                 b.scales = coded.absmax + col * spans;
               } else {
                 scales_of_spans(coded, first, span_shift, b.cols * spans, scales.as<float>());
               }
               for_row_groups<kCodedRowsAtOnce>(product.m, [&]<int Rows>(int64_t row) {
                 dot_coded_columns<Decoder<Precision>, Rows>(arranged.as<Floats>() + row * vectors,
                                                             b, sums);
                 finish<Precision>(product, {sums, kCodedCols, row, col, Rows, b.cols});
               });
             }
           });
}

}  // namespace castwise::cpu::CASTWISE_ISA
