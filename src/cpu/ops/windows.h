// The windows of a dense convolution in 1, 2 or 3 dimensions, and their unfolding into a matrix.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <span>

#include "cpu/runtime.h"

namespace castwise::cpu {

struct Geometry {
  /// From three lists that have a value for each dimension, or one for all. It starts out
  /// channels-first.
  Geometry(const at::Tensor& input, const at::Tensor& weight, std::span<const c10::IValue> lists);

  /// Whether the call is well formed, and its output is not empty.
  bool is_valid(int64_t groups = 1) const;
  c10::DimVector out_sizes() const;
  bool is_channels_last() const { return format != at::MemoryFormat::Contiguous; }

  /// Within a window, the channel runs fastest if it does so in memory.
  at::Tensor in_window_order(const at::Tensor& tensor, int64_t channel_dim) const {
    return is_channels_last() ? tensor.movedim(channel_dim, -1) : tensor;
  }

  /// A view of the padded input: image, output position, channel, position in the window.
  at::Tensor windows(const at::Tensor& input, at::ScalarType dtype) const;

  c10::DimVector input_sizes;
  c10::DimVector weight_sizes;
  int64_t dims;
  c10::DimVector stride;
  c10::DimVector padding;
  c10::DimVector dilation;
  at::MemoryFormat format = at::MemoryFormat::Contiguous;
};

/// Divides the images and output positions into boxes of about `positions` each, so that only a
/// box's windows are ever unfolded.
class Chunks {
 public:
  Chunks(const Geometry& geometry, int64_t positions, bool joins_images);

  int64_t count() const { return count_; }
  /// One chunk of `Geometry::windows`.
  at::Tensor of_windows(const at::Tensor& windows, int64_t chunk) const;
  /// One chunk of the output or its gradient, with the channels first.
  at::Tensor of_output(const at::Tensor& output, int64_t chunk) const;

 private:
  at::Tensor slice(at::Tensor tensor, int64_t first_dim, int64_t chunk) const;

  // Both are over the images, then each spatial dimension.
  c10::DimVector sizes_;
  c10::DimVector box_;
  int64_t count_ = 1;
};

/// A slice of `Geometry::windows` as the columns of a matrix.
class Unfolded {
 public:
  Unfolded(const Geometry& geometry, const at::Tensor& windows);

  const at::Tensor& matrix() const { return matrix_; }

 private:
  std::optional<Scratch> memory_;
  at::Tensor matrix_;
};

}  // namespace castwise::cpu
