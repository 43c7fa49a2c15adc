// A depthwise convolution as the kernels see it: planes of 16-bit values, one filter a channel.
#pragma once

#include "cpu/product.h"

namespace castwise::cpu {

struct Axis {
  int64_t size = 1;
  int64_t out_size = 1;
  int64_t taps = 1;
  int64_t stride = 1;  // Along x, 1 or 2.
  int64_t padding = 0;
  int64_t dilation = 1;
  /// The distance between input elements, with zeros in the gaps, for an input's gradient.
  int64_t spread = 1;
};

/// Contiguous tensors of [images, channels, y, x], of which one call takes some channels.
struct Depthwise {
  Element precision = Element::kBf16;
  int64_t images = 0;
  int64_t channels = 0;
  Axis y;
  Axis x;
  const uint16_t* input = nullptr;
  /// Either `out` is computed from the weight and any bias, or the weight from `gradient`.
  float* weight = nullptr;
  const float* bias = nullptr;
  uint16_t* out = nullptr;
  const uint16_t* gradient = nullptr;
  int64_t first_channel = 0;
  int64_t end_channel = 0;
};

}  // namespace castwise::cpu
