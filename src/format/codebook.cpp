// The order of every operation here is that of bitsandbytes, so that the codes are equal.
#include "format/codebook.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace castwise::format {
namespace {

/// Quantiles of the normal distribution, from the QLoRA paper.
constexpr std::array<float, kCodes> kNf4{-1.0F,
                                         -0.6961928009986877F,
                                         -0.5250730514526367F,
                                         -0.39491748809814453F,
                                         -0.28444138169288635F,
                                         -0.18477343022823334F,
                                         -0.09105003625154495F,
                                         0.0F,
                                         0.07958029955625534F,
                                         0.16093020141124725F,
                                         0.24611230194568634F,
                                         0.33791524171829224F,
                                         0.44070982933044434F,
                                         0.5626170039176941F,
                                         0.7229568362236023F,
                                         1.0F};

constexpr std::array<float, kCodes> kFp4 = [] {
  constexpr std::array<float, kCodes / 2> kTwelfths{0, 0.0625, 8, 12, 4, 6, 2, 3};
  std::array<float, kCodes> values{};
  for (size_t i = 1; i < kTwelfths.size(); ++i) {
    values[i] = kTwelfths[i] / 12;
    values[i + kTwelfths.size()] = -values[i];
  }
  return values;
}();

/// Compared as integers, so that a NaN wins and the loop vectorises.
float largest_magnitude(std::span<const float> block) {
  int32_t largest = 0;
  for (const float x : block) largest = std::max(largest, std::bit_cast<int32_t>(x) & 0x7FFFFFFF);
  return std::bit_cast<float>(largest);
}

}  // namespace

Codebook::Codebook(const std::array<float, kCodes>& values) : values_(values) {
  std::array<uint8_t, kCodes> rising{};
  std::iota(rising.begin(), rising.end(), 0);
  std::ranges::stable_sort(rising, {}, [&](uint8_t code) { return values[code]; });
  for (size_t i = 0; i < midpoints_.size(); ++i) {
    midpoints_[i] = (values[rising[i]] + values[rising[i + 1]]) / 2;
  }
  for (size_t i = 0; i < byte_of_ranks_.size(); ++i) {
    byte_of_ranks_[i] = static_cast<uint8_t>(rising[i / kCodes] << 4 | rising[i % kCodes]);
  }
}

const Codebook* Codebook::find(std::string_view name) {
  static const Codebook nf4(kNf4);
  static const Codebook fp4(kFp4);
  if (name == "nf4") return &nf4;
  return name == "fp4" ? &fp4 : nullptr;
}

float Codebook::encode(std::span<const float> block, bool is_short, uint8_t* packed) const {
  const float largest = largest_magnitude(block);
  const float floored = std::max(largest, 1e-38F);
  const auto pack = [&](const auto& normalised) {
    const auto midpoints = midpoints_;
    const auto rank_of = [&](float x) {
      int32_t rank = 0;
      for (const float midpoint : midpoints) rank += x > midpoint ? 1 : 0;
      return rank;
    };
    std::array<int32_t, kLargestBlock + 1> ranks;
    for (size_t i = 0; i < block.size(); ++i) ranks[i] = rank_of(normalised(block[i]));
    if (block.size() % 2 != 0) ranks[block.size()] = rank_of(0);
    for (size_t i = 0; i < block.size(); i += 2) {
      packed[i / 2] = byte_of_ranks_[ranks[i] * kCodes + ranks[i + 1]];
    }
  };
  if (is_short) {
    pack([&](float x) { return x / floored; });
    return floored;
  }
  pack([inverse = 1 / floored](float x) { return x * inverse; });
  return largest;
}

float encode_nested(std::span<const float> block, std::span<const float, kNestedCodes> values,
                    uint8_t* codes) {
  const float largest = largest_magnitude(block);
  if (!(largest > 0)) {
    std::fill_n(codes, block.size(), 0);
    return largest;
  }
  for (const float x : block) {
    // Each value snaps to a grid of 65,536 points first. An infinite inverse makes NaN of a zero.
    const float unit = x == 0 ? 0 : std::min(1.0F, std::max(-1.0F, x * (1 / largest)));
    const float point = std::floor((unit + 1) * 0.5F * 65535 + 0.5F);
    const float snapped = -1 + 2 * point / 65535;
    size_t code = 0;
    for (size_t step = kNestedCodes / 2; step > 0; step /= 2) {
      code += (values[code + step - 1] + values[code + step]) / 2 < snapped ? step : 0;
    }
    *codes++ = static_cast<uint8_t>(code);
  }
  return largest;
}

}  // namespace castwise::format
