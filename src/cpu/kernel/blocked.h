// The one blocked matmul, as a template over a route: the arithmetic in which it multiplies.
//
// It works in chunks, which bound its memory. All threads share the packed rows of a chunk of a;
// each packs its own slabs of b, one at a time, into L2. Every output adds its blocks in order of
// depth, so the result does not depend on how threads divide the work.
#pragma once

#include "cpu/kernel/finish.h"
#include "cpu/kernel/tile.h"
#include "cpu/runtime.h"

namespace castwise::cpu::CASTWISE_ISA {

template <class Route>
class Blocked {
 public:
  Blocked(const Product& product, const Route& route)
      : product_(product), route_(route), slab_rows_(choose_slab_rows(product)) {}

  static int64_t chunk_depth(int64_t k) { return even_share(k, kChunkDepth, kBlockDepth<Route>); }

  void run() const {
    const int64_t rows = even_share(product_.m, kChunkRows, slab_rows_);
    const int64_t depth = chunk_depth(product_.k);
    const bool in_parts = depth < product_.k;
    const int64_t cols = in_parts ? even_share(product_.n, kChunkCols, kSlabCols) : product_.n;
    const Scratch packed_a(rows / slab_rows_ * slab_bytes<Route>(slab_rows_, depth));
    const Scratch partial_sums(in_parts ? rows * cols * size_of(Element::kFp32) : 0);

    Chunk chunk{.packed_a = packed_a.as<Words>(),
                .partial_sums = in_parts ? partial_sums.as<float>() : nullptr};
    for (chunk.row = 0; chunk.row < product_.m; chunk.row += rows) {
      chunk.rows = lesser(rows, product_.m - chunk.row);
      for (chunk.col = 0; chunk.col < product_.n; chunk.col += cols) {
        chunk.cols = lesser(cols, product_.n - chunk.col);
        for (chunk.at = 0; chunk.at < product_.k; chunk.at += depth) {
          chunk.depth = lesser(depth, product_.k - chunk.at);
          run_chunk(chunk);
        }
      }
    }
  }

 private:
  // A packed slab of b takes 128 KB of L2; a chunk of a 2 MB and its partial sums 8 MB of L3.
  static constexpr int64_t kChunkDepth = 512 * Route::kCellDepth;
  static constexpr int64_t kChunkRows = 22 * kSlabRows;
  static constexpr int64_t kChunkCols = 32 * kSlabCols;
  static constexpr int64_t kPackCost = 16;  // Of one element, in multiply-adds.

  struct Chunk {
    Words* packed_a = nullptr;
    float* partial_sums = nullptr;  // Null when one chunk spans the depth.
    int64_t row = 0, rows = 0;
    int64_t col = 0, cols = 0;
    int64_t at = 0, depth = 0;
  };

  /// The size, in whole units, of the fewest equal parts that are at most `limit`.
  static int64_t even_share(int64_t total, int64_t limit, int64_t unit) {
    return round_up(total <= limit ? total : ceil_div(total, ceil_div(total, limit)), unit);
  }

  /// Lower slabs, where full ones are too few to divide evenly among the threads.
  static int64_t choose_slab_rows(const Product& product) {
    const int64_t threads = available_threads();
    const int64_t a_slabs = ceil_div(product.m, kSlabRows);
    const int64_t b_slabs = ceil_div(product.n, kSlabCols);
    if (a_slabs * b_slabs >= 8 * threads || b_slabs % threads == 0) return kSlabRows;
    return round_up(ceil_div(product.m, round_up(a_slabs, threads)), 16);
  }

  Piece piece_of_a(const Chunk& chunk, int64_t slab) const {
    const int64_t row = slab * slab_rows_;
    return {product_.a, chunk.row + row, lesser(slab_rows_, chunk.rows - row), chunk.at,
            chunk.depth};
  }

  Piece piece_of_b(const Chunk& chunk, int64_t slab) const {
    const int64_t col = slab * kSlabCols;
    return {product_.b.transposed(), chunk.col + col, lesser(kSlabCols, chunk.cols - col), chunk.at,
            chunk.depth};
  }

  void run_chunk(const Chunk& chunk) const {
    const int64_t a_slabs = ceil_div(chunk.rows, slab_rows_);
    const int64_t b_slabs = ceil_div(chunk.cols, kSlabCols);
    const int64_t work = (chunk.rows + kPackCost) * chunk.cols * (chunk.depth + kPackCost);
    const auto pack_a = [&](int64_t begin, int64_t end) {
      for (int64_t slab = begin; slab < end; ++slab) {
        pack_slab<Route>(piece_of_a(chunk, slab),
                         chunk.packed_a + slab * slab_size<Route>(slab_rows_, chunk.depth));
      }
    };
    // Threads that shared out the columns of a narrow output would write to the same cache lines.
    if (b_slabs <= 4 && a_slabs >= 4 * available_threads()) {
      return parallel(a_slabs, work / a_slabs, [&](int64_t begin, int64_t end) {
        pack_a(begin, end);
        for (int64_t first = 0; first < a_slabs * b_slabs; first += a_slabs) {
          multiply_pairs(chunk, first + begin, first + end);
        }
      });
    }
    parallel(a_slabs, slab_rows_ * chunk.depth * kPackCost, pack_a);
    parallel(a_slabs * b_slabs, work / (a_slabs * b_slabs),
             [&](int64_t begin, int64_t end) { multiply_pairs(chunk, begin, end); });
  }

  /// Pairs of slabs are numbered with a running fastest.
  void multiply_pairs(const Chunk& chunk, int64_t begin, int64_t end) const {
    const int64_t a_slabs = ceil_div(chunk.rows, slab_rows_);
    const Scratch packed_b(slab_bytes<Route>(kSlabCols, chunk.depth));
    alignas(64) float whole_sums[kSlabRows * kSlabCols];

    for (int64_t b_slab = begin / a_slabs; b_slab * a_slabs < end; ++b_slab) {
      const int64_t first_pair = b_slab * a_slabs;
      const Piece b = piece_of_b(chunk, b_slab);
      pack_slab<Route>(b, packed_b.as<Words>());
      Prefetcher next(first_pair + a_slabs < end ? piece_of_b(chunk, b_slab + 1) : Piece{},
                      tile_count<Route>(chunk.rows, b.lines, chunk.depth));

      for (int64_t pair = first_pair < begin ? begin : first_pair;
           pair < lesser(end, first_pair + a_slabs); ++pair) {
        const Piece a = piece_of_a(chunk, pair - first_pair);
        float* sums = chunk.partial_sums == nullptr
                          ? whole_sums
                          : chunk.partial_sums + pair * slab_rows_ * kSlabCols;
        const Words* packed_a =
            chunk.packed_a + (pair - first_pair) * slab_size<Route>(slab_rows_, chunk.depth);
        if constexpr (requires { &Route::multiply; }) {
          route_.multiply(a, packed_a, b, packed_b.as<Words>(), sums, next);
        } else {
          multiply_slabs<Route>(packed_a, a.lines, packed_b.as<Words>(), b.lines, chunk.depth, sums,
                                chunk.at == 0, next);
        }
        if (chunk.at + chunk.depth < product_.k) continue;
        finish_tile<Route::kPrecision, kSlabRows, kSlabCols>(
            product_, {sums, kSlabCols, a.first_line, b.first_line, a.lines, b.lines});
      }
    }
  }

  const Product& product_;
  const Route& route_;
  int64_t slab_rows_;
};

}  // namespace castwise::cpu::CASTWISE_ISA
