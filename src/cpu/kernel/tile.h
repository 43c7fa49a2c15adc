// The inner loops: packed slabs in, fp32 sums out.
#pragma once

#include "cpu/kernel/pack.h"

namespace castwise::cpu::CASTWISE_ISA {

constexpr int kTileRows = 6;

/// Multiplies 2 * Pairs lines of a by Vectors strips of b, over one block. A tile may cross from
/// one strip of a to the next, but a pair of lines never does, so each pair has one pointer.
/// Not inlined: GCC keeps the sums in registers only while they are the locals of a small function.
template <class Route, int Pairs, int Vectors>
[[gnu::noinline]] void multiply_tile(const Words* a_block, int64_t first_row, const Words* b,
                                     int64_t cells, float* sums, bool first_block) {
  constexpr int kRows = 2 * Pairs;
  const uint32_t* a[Pairs];
  CASTWISE_UNROLL
  for (int pair = 0; pair < Pairs; ++pair) {
    const auto row = static_cast<uint64_t>(first_row) + 2 * pair;
    a[pair] = reinterpret_cast<const uint32_t*>(a_block + row / kLanes * kStripSize<Route>) +
              row % kLanes;
  }

  typename Route::Total totals[kRows][Vectors] = {};
  int64_t cell = 0;
  do {  // GCC 12 spills half of the totals if this is a for loop that it may skip or unroll.
    Words columns[Vectors];
    CASTWISE_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = b[v * kStripSize<Route> + cell];
    CASTWISE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words row = Words{} + a[r / 2][cell * kLanes + r % 2];
      CASTWISE_UNROLL
      for (int v = 0; v < Vectors; ++v) totals[r][v] = Route::add(row, columns[v], totals[r][v]);
    }
  } while (++cell < cells);

  CASTWISE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats a_scale = broadcast(load<float>(a[r / 2] + Route::kCells * kLanes + r % 2));
    CASTWISE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* target = sums + r * kSlabCols + v * kLanes;
      const auto b_scale = bits_as<Floats>(b[v * kStripSize<Route> + Route::kCells]);
      const Floats before = first_block ? Floats{} : load<Floats>(target);
      store(target, Route::add_to_sum(totals[r][v], a_scale, b_scale, before));
    }
  }
}

/// Runs all the rows of a block of a against up to `Vectors` strips of b, which stay in L1.
template <class Route, int Vectors>
CASTWISE_INLINE void multiply_panel(const Words* a, int64_t rows, const Words* b, int64_t strips,
                                    int64_t cells, float* sums, bool first, Prefetcher& next) {
  if constexpr (Vectors > 1) {
    if (strips < Vectors) {
      return multiply_panel<Route, Vectors - 1>(a, rows, b, strips, cells, sums, first, next);
    }
  }
  for (int64_t row = 0; row < rows; row += kTileRows) {
    next.step();
    float* tile = sums + row * kSlabCols;
    if (rows - row > 4) {
      multiply_tile<Route, 3, Vectors>(a, row, b, cells, tile, first);
    } else if (rows - row > 2) {
      multiply_tile<Route, 2, Vectors>(a, row, b, cells, tile, first);
    } else {
      multiply_tile<Route, 1, Vectors>(a, row, b, cells, tile, first);
    }
  }
}

/// Adds the product of two slabs to kSlabRows x kSlabCols sums, or with `first` sets them to it.
template <class Route>
void multiply_slabs(const Words* a, int64_t rows, const Words* b, int64_t cols, int64_t depth,
                    float* sums, bool first, Prefetcher& next) {
  const int64_t a_strips = ceil_div(rows, kLanes);
  const int64_t b_strips = ceil_div(cols, kLanes);
  for (int64_t at = 0; at < depth; at += kBlockDepth<Route>) {
    const int64_t cells = lesser(Route::kCells, ceil_div(depth - at, Route::kCellDepth));
    for (int64_t strip = 0; strip < b_strips; strip += kTileVectors) {
      multiply_panel<Route, kTileVectors>(a, rows, b + strip * kStripSize<Route>, b_strips - strip,
                                          cells, sums + strip * kLanes, first && at == 0, next);
    }
    a += a_strips * kStripSize<Route>;
    b += b_strips * kStripSize<Route>;
  }
}

/// How often multiply_slabs steps its prefetcher.
template <class Route>
constexpr int64_t tile_count(int64_t rows, int64_t cols, int64_t depth) {
  return ceil_div(rows, kTileRows) * ceil_div(cols, int64_t{kTileVectors} * kLanes) *
         ceil_div(depth, kBlockDepth<Route>);
}

}  // namespace castwise::cpu::CASTWISE_ISA
