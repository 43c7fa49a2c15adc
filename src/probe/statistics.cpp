#include "probe/statistics.h"

#include <ATen/Parallel.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "engine/tensors.h"

// The loops below are several times faster on wide vectors, and call nothing.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define CASTWISE_WIDE __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define CASTWISE_WIDE
#endif

namespace castwise::probe {
namespace {

constexpr int64_t kBuckets = std::tuple_size_v<Statistics::Sketch>;
constexpr int64_t kPiece = 2048;
constexpr int32_t kInfinity = 0x7F800000;

/// A mask is huge and negative, and saturates at another value in each dtype. From here down, all
/// values count as the same; and from `kSurelyMask` down, they are no part of a range.
constexpr float kMaskFloor = -32000;
constexpr float kSurelyMask = -1e8;

using Piece = std::array<float, kPiece>;

const std::array<float, 2 * kPiece>& signs() {
  static const auto table = [] {
    std::array<float, 2 * kPiece> values{};
    std::mt19937 random(0);
    for (float& value : values) value = (random() & 1) != 0 ? 1 : -1;
    return values;
  }();
  return table;
}

struct Extremes {
  int32_t infinities = 0;
  int32_t nans = 0;
  int32_t peak_bits = 0;
};

/// Also replaces what is not finite by 0, and floors masks.
CASTWISE_WIDE Extremes clean(float* values, int64_t count) {
  int32_t infinities = 0;
  int32_t nans = 0;
  int32_t peak = 0;
  // On the bits, where a larger negative number is a larger unsigned integer.
  constexpr auto kFloorBits = std::bit_cast<uint32_t>(kMaskFloor);
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<uint32_t>(values[i]);
    const auto size = static_cast<int32_t>(bits & 0x7FFFFFFF);
    infinities += size == kInfinity ? 1 : 0;
    nans += size > kInfinity ? 1 : 0;
    const int32_t finite = size < kInfinity ? -1 : 0;
    const int32_t counted = size & finite & (bits < std::bit_cast<uint32_t>(kSurelyMask) ? -1 : 0);
    peak = counted > peak ? counted : peak;
    values[i] = std::bit_cast<float>((bits < kFloorBits ? bits : kFloorBits) & finite);
  }
  return {infinities, nans, peak};
}

/// In fp64, because a gradient's square may underflow and an activation's overflow.
CASTWISE_WIDE double squared_distance(const float* a, const float* b, int64_t count) {
  double sums[kBuckets] = {};
  for (int64_t at = 0; at < count; at += kBuckets) {
    for (int64_t i = 0; i < kBuckets; ++i) {
      const double difference = a[at + i] - b[at + i];
      sums[i] += difference * difference;
    }
  }
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

CASTWISE_WIDE void fold(const float* values, const float* sign, int64_t count, uint64_t turn,
                        double* sketch) {
  float sums[kBuckets] = {};
  for (int64_t at = 0; at < count; at += kBuckets) {
    for (int64_t i = 0; i < kBuckets; ++i) sums[i] += values[at + i] * sign[at + i];
  }
  // Turning the buckets keeps a channel of outliers from always landing in the same one.
  for (int64_t i = 0; i < kBuckets; ++i) sketch[(i + turn) % kBuckets] += sums[i];
}

template <class Scalar>
[[gnu::always_inline]] inline void widen_as(const void* data, int64_t first, int64_t count,
                                            float* target) {
  const auto* source = static_cast<const Scalar*>(data) + first;
  for (int64_t i = 0; i < count; ++i) target[i] = static_cast<float>(source[i]);
}

CASTWISE_WIDE void widen(const void* data, at::ScalarType dtype, int64_t first, int64_t count,
                         float* target) {
  if (dtype == at::kHalf) return widen_as<at::Half>(data, first, count, target);
  if (dtype == at::kBFloat16) return widen_as<at::BFloat16>(data, first, count, target);
  widen_as<float>(data, first, count, target);
}

/// In the order of its indices, which two runs share whatever their layouts.
at::Tensor readable(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.cpu().resolve_neg().contiguous() : tensor;
}

void add_piece(Statistics& total, const at::Tensor& tensor, const at::Tensor& reference,
               int64_t first, int64_t offset, Binades* binades) {
  static constexpr Piece kZeros{};
  const int64_t count = std::min(kPiece, tensor.numel() - first);
  const int64_t padded = (count + kBuckets - 1) / kBuckets * kBuckets;
  const auto read = [&](const at::Tensor& source, Piece& piece) {
    widen(source.const_data_ptr(), source.scalar_type(), first, count, piece.data());
    std::fill(piece.begin() + count, piece.begin() + padded, 0);
    return clean(piece.data(), padded);
  };
  Piece values;
  const Extremes own = read(tensor, values);
  total.infinities += own.infinities;
  total.nans += own.nans;
  total.peak = std::max(total.peak, std::bit_cast<float>(own.peak_bits));
  total.energy += squared_distance(values.data(), kZeros.data(), padded);
  const auto shift = static_cast<uint64_t>(offset + first) * 0x9E3779B97F4A7C15 >> 53;
  fold(values.data(), signs().data() + shift, padded, shift, total.sketch.data());
  for (int64_t i = 0; binades != nullptr && i < count; ++i) {
    (*binades)[std::bit_cast<uint32_t>(values[i]) >> 23 & 0xFF] += values[i] != 0 ? 1 : 0;
  }
  if (!reference.defined()) return;

  Piece wanted;
  const Extremes theirs = read(reference, wanted);
  total.reference_infinities += theirs.infinities;
  total.reference_nans += theirs.nans;
  total.reference_peak = std::max(total.reference_peak, std::bit_cast<float>(theirs.peak_bits));
  total.reference_energy += squared_distance(wanted.data(), kZeros.data(), padded);
  total.deviation += squared_distance(values.data(), wanted.data(), padded);
}

void merge(Statistics& total, const Statistics& part) {
  total.infinities += part.infinities;
  total.nans += part.nans;
  total.peak = std::max(total.peak, part.peak);
  total.energy += part.energy;
  for (int64_t i = 0; i < kBuckets; ++i) total.sketch[i] += part.sketch[i];
  total.reference_infinities += part.reference_infinities;
  total.reference_nans += part.reference_nans;
  total.reference_peak = std::max(total.reference_peak, part.reference_peak);
  total.reference_energy += part.reference_energy;
  total.deviation += part.deviation;
}

}  // namespace

double relative_norm(double squared_error, double energy) {
  if (energy == 0) return squared_error == 0 ? 0 : 1;
  return std::sqrt(squared_error / energy);
}

void Statistics::add(const at::Tensor& tensor, const at::Tensor& reference, Binades* binades) {
  const at::Tensor own = readable(tensor);
  const at::Tensor theirs = readable(reference);
  const int64_t pieces = (own.numel() + kPiece - 1) / kPiece;
  // Fixed shares, added in order, so that the figures do not depend on the number of threads.
  const int64_t shares = std::min<int64_t>((pieces + 7) / 8, 64);
  std::vector<Statistics> parts(shares);
  std::vector<Binades> counts(binades != nullptr ? shares : 0);
  at::parallel_for(0, shares, 1, [&](int64_t begin, int64_t end) {
    for (int64_t share = begin; share < end; ++share) {
      for (int64_t i = share * pieces / shares; i < (share + 1) * pieces / shares; ++i) {
        add_piece(parts[share], own, theirs, i * kPiece, count,
                  binades != nullptr ? &counts[share] : nullptr);
      }
    }
  });
  for (const Statistics& part : parts) merge(*this, part);
  for (const Binades& part : counts) {
    std::ranges::transform(*binades, part, binades->begin(), std::plus{});
  }
  count += own.numel();
}

double Statistics::error_against_reference() const {
  return relative_norm(deviation, reference_energy);
}

double Statistics::estimated_error_against(const Statistics& reference) const {
  const auto squared = [](double a, double b) { return (a - b) * (a - b); };
  return relative_norm(std::inner_product(sketch.begin(), sketch.end(), reference.sketch.begin(),
                                          0.0, std::plus{}, squared),
                       reference.energy);
}

bool is_measurable(const at::Tensor& tensor) {
  return tensor.defined() && engine::is_castable(tensor, tensor.device().type()) &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_meta() &&
         !tensor._is_zerotensor() && tensor.has_storage() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace castwise::probe
