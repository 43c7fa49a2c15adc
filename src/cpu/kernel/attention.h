// Flash attention on the matmul's packing and tiles.
//
// Scores are computed transposed, a query to a lane. The softmax then needs no sum across lanes,
// and its weights come out already packed for the product with the values.
#pragma once

#include "cpu/attention.h"
#include "cpu/kernel/few_rows.h"
#include "cpu/kernel/float_route.h"
#include "cpu/kernel/softmax.h"

namespace castwise::cpu::CASTWISE_ISA {

/// Up to kLanes values of a mask, along the keys.
template <Element Precision>
CASTWISE_INLINE Floats read_mask(const Matrix& mask, int64_t count) {
  if (mask.element == Element::kFp32) {
    return read_some<RoundingReader<Element::kFp32>>(static_cast<float*>(mask.data),
                                                     mask.col_stride, count);
  }
  return read_some<NarrowReader<Precision>>(static_cast<uint16_t*>(mask.data), mask.col_stride,
                                            count);
}

/// Writes sums that have a row of kSlabCols for each dimension, and a token to a lane.
template <Element Precision>
void write_lines(const Floats* sums, int64_t width, int64_t tokens, const Matrix& target,
                 float factor = 1) {
  for (int64_t dim = 0; dim < width; dim += kSlabRows) {
    finish_tile<Precision, kSlabRows, kSlabCols>(
        {.out = target.transposed(), .alpha = factor},
        {reinterpret_cast<const float*>(sums) + dim * kSlabCols, kSlabCols, dim, 0,
         lesser(kSlabRows, width - dim), tokens});
  }
}

CASTWISE_INLINE void set_logsumexp(const Attention& head, int64_t query, float peak, float total) {
  *static_cast<float*>(head.logsumexp.from(query, 0).data) =
      offset_for(peak) + __builtin_logf(divisor_for(total));
}

template <Element Precision>
class BlockedAttention {
 public:
  explicit BlockedAttention(const Attention& head)
      : head_(head),
        slabs_(ceil_div(head.queries, kSlabCols)),
        padded_width_(round_up(head.width, kLanes)),
        queries_(slabs_ * slab_bytes<Route>(kSlabCols, head.width)),
        outputs_(slabs_ * padded_width_ * kSlabCols * size_of(Element::kFp32)),
        keys_(slab_bytes<Route>(kKeys, head.width)),
        values_(slab_bytes<Route>(padded_width_, kKeys)),
        weights_(slab_bytes<Route>(kSlabCols, kKeys)),
        mask_(slab_bytes<MaskRoute>(kSlabCols, kKeys)) {}

  void run() {
    for (int64_t slab = 0; slab < slabs_; ++slab) {
      pack_slab<Route>({head_.query, slab * kSlabCols, queries_in(slab), 0, head_.width},
                       queries(slab));
    }
    for (Floats& peak : peaks_) peak = broadcast(kMinusInfinity);

    for (int64_t key = 0; key < keys_seen(slabs_ - 1); key += kKeys) {
      const int64_t count = lesser(kKeys, head_.keys - key);
      pack_slab<Route>({head_.key, key, count, 0, head_.width}, keys_.as<Words>());
      pack_slab<Route>({head_.value.transposed(), 0, head_.width, key, count}, values_.as<Words>());
      for (int64_t slab = 0; slab < slabs_; ++slab) {
        if (key < keys_seen(slab)) add_keys(slab, key, count);
      }
    }
    for (int64_t slab = 0; slab < slabs_; ++slab) write(slab);
  }

 private:
  using Route = ExactRoute<Precision>;
  using MaskRoute = FloatRoute<Element::kFp32>;

  /// Keys to a step. Their scores take 32 KB.
  static constexpr int64_t kKeys = 128;
  static constexpr int64_t kStrips = kSlabCols / kLanes;

  int64_t queries_in(int64_t slab) const {
    return lesser(kSlabCols, head_.queries - slab * kSlabCols);
  }

  int64_t keys_seen(int64_t slab) const {
    const int64_t end = head_.first_position + slab * kSlabCols + queries_in(slab);
    return head_.causal ? lesser(end, head_.keys) : head_.keys;
  }

  Words* queries(int64_t slab) const {
    return queries_.as<Words>() + slab * slab_size<Route>(kSlabCols, head_.width);
  }

  /// A row for each dimension of the values.
  Floats* outputs(int64_t slab) const {
    return outputs_.as<Floats>() + slab * padded_width_ * kStrips;
  }

  void add_keys(int64_t slab, int64_t first_key, int64_t count) {
    const int64_t lines = queries_in(slab);
    const int64_t strips = ceil_div(lines, kLanes);
    Prefetcher none({}, 1);
    multiply_slabs<Route>(keys_.as<Words>(), count, queries(slab), lines, head_.width,
                          reinterpret_cast<float*>(scores_), true, none);
    if (head_.mask.data != nullptr) {
      const Piece mask{head_.mask, slab * kSlabCols, lines, first_key, count};
      (head_.mask.element == Element::kFp32
           ? pack_slab<MaskRoute>
           : pack_slab<FloatRoute<Precision>>)(mask, mask_.as<Words>());
    }
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t position = head_.first_position + slab * kSlabCols + strip * kLanes;
      const Floats peak = adjust_scores(strips, strip, position - first_key, count);
      weigh(slab, strips, strip, count, peak, first_key == 0);
    }
    multiply_slabs<Route>(values_.as<Words>(), head_.width, weights_.as<Words>(), lines, count,
                          reinterpret_cast<float*>(outputs(slab)), first_key == 0, none);
  }

  /// Scales and masks one strip of scores, and returns their peak. The strip's first query has the
  /// position of the key `diagonal`.
  Floats adjust_scores(int64_t strips, int64_t strip, int64_t diagonal, int64_t count) {
    const Floats scale = broadcast(head_.scale);
    const bool has_mask = head_.mask.data != nullptr;
    const int64_t first_hidden = head_.causal ? diagonal + 1 : count;
    Words* const mask = mask_.as<Words>();
    Floats peaks[2] = {broadcast(kMinusInfinity), broadcast(kMinusInfinity)};
    for (int64_t key = 0; key < count; ++key) {
      Floats score = scores_[key][strip] * scale;
      if (key >= first_hidden) {
        const auto first_to_see = static_cast<int32_t>(key - diagonal);
        score = lane_numbers() < first_to_see ? broadcast(kMinusInfinity) : score;
      }
      if (has_mask) score += bits_as<Floats>(cell_at<MaskRoute>(mask, strips, strip, key));
      scores_[key][strip] = score;
      const Floats peak = greater(score, peaks[0]);  // Two chains hide the latency.
      peaks[0] = peaks[1];
      peaks[1] = peak;
    }
    return greater(peaks[0], peaks[1]);
  }

  /// Turns one strip of scores into packed weights, and rescales what earlier keys gave.
  void weigh(int64_t slab, int64_t strips, int64_t strip, int64_t count, Floats new_peak,
             bool first) {
    Floats& peak = peaks_[slab * kStrips + strip];
    const Floats old_peak = peak;
    peak = greater(old_peak, new_peak);
    const Floats offset = offset_for(peak);
    Words* const packed = weights_.as<Words>();
    Floats total{};
    for (int64_t key = 0; key < count; key += Route::kCellDepth) {
      Floats weights[Route::kCellDepth] = {};
      CASTWISE_UNROLL
      for (int i = 0; i < Route::kCellDepth; ++i) {
        if (key + i < count) weights[i] = exp_of_negative(scores_[key + i][strip] - offset);
        total += weights[i];
        if constexpr (Route::kCellDepth > 1)
          weights[i] = RoundingReader<Precision>::stored(weights[i]);
      }
      cell_at<Route>(packed, strips, strip, key) = Route::cell_of(weights);
    }
    const Floats shrink = exp_of_negative(old_peak - offset);
    totals_[slab * kStrips + strip] = totals_[slab * kStrips + strip] * shrink + total;
    if (!first) scale_outputs(slab, strip, shrink);
  }

  void scale_outputs(int64_t slab, int64_t strip, Floats factor) const {
    Floats* sums = outputs(slab) + strip;
    for (int64_t dim = 0, width = head_.width; dim < width; ++dim) sums[dim * kStrips] *= factor;
  }

  void write(int64_t slab) const {
    const int64_t first = slab * kSlabCols;
    for (int64_t i = 0; i < queries_in(slab); ++i) {
      const int64_t strip = (first + i) / kLanes;
      if (i % kLanes == 0) scale_outputs(slab, i / kLanes, 1 / divisor_for(totals_[strip]));
      set_logsumexp(head_, first + i, peaks_[strip][i % kLanes], totals_[strip][i % kLanes]);
    }
    write_lines<Precision>(outputs(slab), head_.width, queries_in(slab), head_.out.from(first, 0));
  }

  const Attention& head_;
  int64_t slabs_;
  int64_t padded_width_;
  Scratch queries_, outputs_, keys_, values_, weights_, mask_;
  Floats scores_[kKeys][kStrips];
  Floats peaks_[kMostQueries / kLanes];
  Floats totals_[kMostQueries / kLanes] = {};
};

/// One query, as in generation, on the streaming kernels.
template <Element Precision>
void attend_one(const Attention& head, int64_t query) {
  using Reader = NarrowReader<Precision>;
  const int64_t keys = head.causal ? lesser(head.first_position + query + 1, head.keys) : head.keys;
  const int64_t padded_keys = round_up(keys, kLanes);
  const int64_t padded_width = round_up(head.width, kLanes);
  const Scratch memory((padded_keys + padded_width) * size_of(Element::kFp32));
  auto* scores = memory.as<float>();
  float* wide = scores + padded_keys;

  widen_row<Precision>(head.query.from(query, 0), head.width, wide);
  dot_columns<Reader, 1>({wide, 0}, head.key.transposed(), keys, head.width, scores, 0);
  Floats peaks = broadcast(kMinusInfinity);
  for (int64_t key = 0; key < keys; key += kLanes) {
    Floats score = load<Floats>(scores + key) * head.scale;
    if (head.mask.data != nullptr)
      score += read_mask<Precision>(head.mask.from(query, key), keys - key);
    const auto present = static_cast<int32_t>(lesser(keys - key, kLanes));
    score = lane_numbers() < present ? score : broadcast(kMinusInfinity);
    store(scores + key, score);
    peaks = greater(score, peaks);
  }
  const float peak = greatest_of_lanes(peaks);
  Floats totals{};
  for (int64_t key = 0; key < keys; key += kLanes) {
    const Floats weights = exp_of_negative(load<Floats>(scores + key) - offset_for(peak));
    store(scores + key, weights);
    totals += weights;
  }
  const float total = sum_of_lanes(totals);
  set_logsumexp(head, query, peak, total);

  const Product mixing{.m = 1,
                       .n = head.width,
                       .k = keys,
                       .b = head.value,
                       .out = head.out.from(query, 0),
                       .alpha = 1 / divisor_for(total)};
  few_rows_by_rows<Precision, Reader>(mixing, {scores, 0}, 0, head.width);
}

template <Element Precision>
void attend(const Attention& head) {
  // The last piece of a long head takes the route of the others, whatever the number of threads.
  if (head.first_position + head.queries > kFewQueries)
    return BlockedAttention<Precision>(head).run();
  for (int64_t query = 0; query < head.queries; ++query) attend_one<Precision>(head, query);
}

}  // namespace castwise::cpu::CASTWISE_ISA
