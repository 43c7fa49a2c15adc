// Flash attention's backward pass, on squares of 64 queries and 64 keys.
//
// Here a lane is a key. The weights and the scores' gradients then come out already packed for two
// of the three products that take them, and only the queries' gradient needs a transpose.
#pragma once

#include "cpu/kernel/attention.h"

namespace castwise::cpu::CASTWISE_ISA {

template <Element Precision>
class AttentionBackward {
 public:
  explicit AttentionBackward(const AttentionGradients& job)
      : job_(job),
        head_(job.head),
        slabs_(ceil_div(head_.queries, kSide)),
        width_(round_up(head_.width, kLanes)),
        queries_(slabs_, width_),
        out_gradients_(slabs_, width_),
        keys_(1, width_),
        values_(slab_bytes<Route>(kSide, width_)),
        square_memory_(2 * kSquare * int64_t{sizeof(Words)}),
        sums_((slabs_ + 2) * width_ * kSide * size_of(Element::kFp32)),
        baselines_(head_.queries * size_of(Element::kFp32)) {}

  void run() {
    find_baselines();
    for (int64_t slab = 0; slab < slabs_; ++slab) {
      queries_.pack(slab, head_.query.from(slab * kSide, 0), queries_in(slab), head_.width);
      out_gradients_.pack(slab, job_.of_out.from(slab * kSide, 0), queries_in(slab), head_.width);
    }
    for (int64_t key = 0; key < head_.keys; key += kSide) {
      const int64_t count = lesser(kSide, head_.keys - key);
      keys_.pack(0, head_.key.from(key, 0), count, head_.width);
      pack_slab<Route>({head_.value, key, count, 0, head_.width}, values_.as<Words>());
      std::memset(key_sums(), 0, 2 * width_ * kSide * sizeof(float));
      for (int64_t slab = head_.causal ? key / kSide : 0; slab < slabs_; ++slab) {
        add_square(slab, key, count);
      }
      write(key_sums(), count, job_.of_key.from(key, 0), head_.scale);
      write(value_sums(), count, job_.of_value.from(key, 0), 1);
    }
    for (int64_t slab = 0; slab < slabs_; ++slab) {
      write(query_sums(slab), queries_in(slab), job_.of_query.from(slab * kSide, 0), head_.scale);
    }
  }

 private:
  using Route = ExactRoute<Precision>;
  /// Packs like Route, and rounds only where Route's cells cannot hold fp32.
  using WideRoute = std::conditional_t<Route::kCellDepth == 1, FloatRoute<Element::kFp32>, Route>;

  static constexpr int64_t kSide = kSlabCols;
  static constexpr int64_t kStrips = kSide / kLanes;
  static constexpr int64_t kSquare = slab_size<Route>(kSide, kSide);

  /// Slabs of tokens, each packed twice: with its tokens as the lines, and with its dimensions.
  class BothWays {
   public:
    BothWays(int64_t slabs, int64_t width)
        : first_size_(slab_size<Route>(kSide, width)),
          size_(first_size_ + slab_size<Route>(width, kSide)),
          memory_(slabs * size_ * int64_t{sizeof(Words)}) {}

    void pack(int64_t slab, const Matrix& tokens, int64_t count, int64_t width) const {
      pack_slab<Route>({tokens, 0, count, 0, width}, by_token(slab));
      pack_slab<Route>({tokens.transposed(), 0, width, 0, count}, by_dimension(slab));
    }
    Words* by_token(int64_t slab) const { return memory_.as<Words>() + slab * size_; }
    Words* by_dimension(int64_t slab) const { return by_token(slab) + first_size_; }

   private:
    int64_t first_size_;
    int64_t size_;
    Scratch memory_;
  };

  int64_t queries_in(int64_t slab) const { return lesser(kSide, head_.queries - slab * kSide); }
  Floats* query_sums(int64_t slab) const { return sums_.as<Floats>() + slab * width_ * kStrips; }
  Floats* key_sums() const { return query_sums(slabs_); }
  Floats* value_sums() const { return query_sums(slabs_ + 1); }
  Words* weights() const { return square_memory_.as<Words>(); }
  Words* slopes() const { return weights() + kSquare; }

  static void multiply(const Words* a, int64_t rows, const Words* b, int64_t cols, int64_t depth,
                       void* sums, bool first) {
    Prefetcher none({}, 1);
    multiply_slabs<Route>(a, rows, b, cols, depth, static_cast<float*>(sums), first, none);
  }

  /// A query's baseline is the weighted mean of its weights' gradients: out . of_out.
  void find_baselines() const {
    const Scratch wide(2 * width_ * size_of(Element::kFp32));
    const Floats* pair = wide.as<Floats>();
    for (int64_t query = 0; query < head_.queries; ++query) {
      widen_row<Precision>(head_.out.from(query, 0), head_.width, wide.as<float>());
      widen_row<Precision>(job_.of_out.from(query, 0), head_.width, wide.as<float>() + width_);
      Floats total{};
      for (int64_t i = 0; i < width_ / kLanes; ++i) {
        total = multiply_add(pair[i], pair[i + width_ / kLanes], total);
      }
      baselines_.as<float>()[query] = sum_of_lanes(total);
    }
  }

  void add_square(int64_t slab, int64_t first_key, int64_t keys) {
    const int64_t queries = queries_in(slab);
    const int64_t width = head_.width;
    multiply(queries_.by_token(slab), queries, keys_.by_token(0), keys, width, scores_, true);
    multiply(out_gradients_.by_token(slab), queries, values_.as<Words>(), keys, width, slopes_,
             true);
    for (int64_t row = 0; row < queries; ++row) {
      derive_row(row, slab * kSide + row, first_key, keys);
    }
    pack_rows(scores_, queries, keys, weights());
    pack_rows(slopes_, queries, keys, slopes());
    multiply(out_gradients_.by_dimension(slab), width, weights(), keys, queries, value_sums(),
             false);
    multiply(queries_.by_dimension(slab), width, slopes(), keys, queries, key_sums(), false);
    pack_slab<WideRoute>({{slopes_, Element::kFp32, kSide, 1}, 0, queries, 0, keys}, slopes());
    multiply(keys_.by_dimension(0), width, slopes(), queries, keys, query_sums(slab),
             first_key == 0);
  }

  /// Turns one query's scores into its weights, and their gradients into those of the scores.
  CASTWISE_INLINE void derive_row(int64_t row, int64_t query, int64_t first_key, int64_t keys) {
    const float logsumexp = load<float>(head_.logsumexp.from(query, 0).data);
    const float baseline = baselines_.as<float>()[query];
    const float scale = head_.scale;
    const Matrix mask = head_.mask.from(query, first_key);
    const bool has_mask = head_.mask.data != nullptr;
    const int64_t seen = head_.causal ? lesser(query - first_key + 1, keys) : keys;
    for (int64_t strip = 0; strip * kLanes < keys; ++strip) {
      const int64_t key = strip * kLanes;
      Floats score = scores_[row][strip] * scale;
      if (has_mask) score += read_mask<Precision>(mask.from(0, key), keys - key);
      if (key + kLanes > seen) {
        const auto present = static_cast<int32_t>(seen - key);
        score = lane_numbers() < present ? score : broadcast(kMinusInfinity);
      }
      // Under a huge mask, rounding can lift a score above the logsumexp.
      const Floats exponent = score - logsumexp;
      const Floats weight = exp_of_negative(exponent > 0 ? Floats{} : exponent);
      scores_[row][strip] = weight;
      slopes_[row][strip] = weight * (slopes_[row][strip] - baseline);
    }
  }

  static void pack_rows(const Floats (&square)[kSide][kStrips], int64_t rows, int64_t keys,
                        Words* slab) {
    const int64_t strips = ceil_div(keys, kLanes);
    for (int64_t strip = 0; strip < strips; ++strip) {
      for (int64_t row = 0; row < rows; row += Route::kCellDepth) {
        Floats values[Route::kCellDepth] = {};
        CASTWISE_UNROLL
        for (int i = 0; i < Route::kCellDepth; ++i) {
          if (row + i < rows) {
            values[i] = RoundingReader<WideRoute::kPrecision>::stored(square[row + i][strip]);
          }
        }
        cell_at<Route>(slab, strips, strip, row) = Route::cell_of(values);
      }
    }
  }

  void write(const Floats* sums, int64_t tokens, const Matrix& target, float factor) const {
    (target.element == Element::kFp32
         ? write_lines<Element::kFp32>
         : write_lines<Precision>)(sums, head_.width, tokens, target, factor);
  }

  const AttentionGradients& job_;
  const Attention& head_;
  int64_t slabs_;
  int64_t width_;  // Padded to whole vectors.
  BothWays queries_, out_gradients_, keys_;
  Scratch values_, square_memory_, sums_, baselines_;
  Floats scores_[kSide][kStrips];
  Floats slopes_[kSide][kStrips];  // Gradients: first of the weights, then of the scores.
};

template <Element Precision>
void attend_backward(const AttentionGradients& job) {
  AttentionBackward<Precision>(job).run();
}

}  // namespace castwise::cpu::CASTWISE_ISA
