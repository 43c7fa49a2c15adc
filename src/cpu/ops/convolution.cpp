#include "cpu/ops/convolution.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/convolution_backward.h>

#include <algorithm>

#include "cpu/ops/depthwise.h"
#include "cpu/ops/products.h"
#include "cpu/ops/windows.h"

namespace castwise::cpu {
namespace {

// With fewer filters, or fewer values in a window, unfolding costs more than the product saves.
constexpr int64_t kLeastFilters = 32;
constexpr int64_t kLeastWindow = 32;
// Windows are unfolded in chunks that stay in the cache, but are enough to repay packing the
// weight.
constexpr int64_t kChunkElements = 1 << 19;
constexpr int64_t kLeastChunkLines = 512;

bool is_ours(const Geometry& geometry, at::ScalarType dtype, int64_t groups = 1) {
  if (onednn_support(dtype) != Native::kNone || !geometry.is_valid(groups)) return false;
  if (groups != 1) return is_our_depthwise(geometry, groups);
  const c10::IntArrayRef sizes = geometry.weight_sizes;
  return sizes[0] >= kLeastFilters && c10::multiply_integers(sizes.slice(1)) >= kLeastWindow;
}

/// `out` has the product's elements in order, with any sizes.
void write(const TensorProduct& product, const at::Tensor& out) {
  if (at::detail::computeStride(out.sizes(), out.strides(), product.sizes())) {
    product.write_to(out.view(product.sizes()));
  } else {
    out.copy_(product.compute().view(out.sizes()));
  }
}

at::Tensor convolve(const Geometry& geometry, at::ScalarType dtype, const at::Tensor& input,
                    const at::Tensor& weight, const at::Tensor& bias) {
  const at::Tensor out = at::detail::empty_cpu(geometry.out_sizes(), dtype, false, geometry.format);
  const at::Tensor windows = geometry.windows(input, dtype);
  const at::Tensor filters = geometry.in_window_order(weight, 1).flatten(1);
  const at::Tensor addend = bias.defined() ? bias.unsqueeze(1) : bias;

  const int64_t per_image = out.numel() / (out.size(0) * out.size(1));
  const int64_t positions = std::max(kChunkElements / filters.size(1), kLeastChunkLines);
  // Images share a product only where that is free, or where one alone is too small.
  const bool joins_images = geometry.is_channels_last() || per_image < kLeastChunkLines;
  const int64_t images = joins_images ? std::max<int64_t>(positions / per_image, 1) : 1;
  const int64_t bands = std::min(ceil_div(per_image, positions), out.size(2));
  const int64_t rows = ceil_div(out.size(2), bands);
  const int64_t chunks_down = ceil_div(out.size(2), rows);
  const int64_t chunks = ceil_div(out.size(0), images) * chunks_down;
  deal(chunks, out.numel() / chunks * filters.size(1), [&](int64_t begin, int64_t end) {
    const c10::impl::ExcludeDispatchKeyGuard on_this_thread(kAboveKernels);
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const int64_t image = chunk / chunks_down * images;
      const int64_t row = chunk % chunks_down * rows;
      const Unfolded unfolded(geometry,
                              windows.slice(0, image, image + images).slice(1, row, row + rows));
      write({dtype, filters, unfolded.matrix(), addend},
            out.slice(0, image, image + images).slice(2, row, row + rows).transpose(0, 1));
    }
  });
  return out;
}

/// Both schemas begin with input, weight, bias, stride, padding, dilation.
Results forward(const Call& call, int64_t groups) {
  const at::Tensor& input = call.args[0].toTensor();
  const at::Tensor& weight = call.args[1].toTensor();
  const at::Tensor bias = call.args[2].isTensor() ? call.args[2].toTensor() : at::Tensor{};
  const Geometry geometry(input, weight, call.args.subspan(3));
  if (!is_ours(geometry, call.dtype, groups)) return {};
  if (bias.defined() && bias.sizes() != weight.sizes().slice(0, 1)) return {};
  if (groups != 1) return {depthwise_forward(geometry, input, weight, bias)};
  return {convolve(geometry, call.dtype, input, weight, bias)};
}

/// Each chunk takes some channels at all positions, so that every sum is rounded once.
at::Tensor weight_gradient(const Geometry& geometry, const at::Tensor& gradient,
                           const at::Tensor& input) {
  const at::ScalarType dtype = gradient.scalar_type();
  const at::Tensor out =
      at::detail::empty_cpu(geometry.weight_sizes, dtype, false, geometry.format);
  const at::Tensor windows = geometry.windows(input, dtype);
  const at::Tensor by_filter = gradient.transpose(0, 1).flatten(1);

  const int64_t window = out.numel() / out.size(0);
  const int64_t lines = std::max(kChunkElements / by_filter.size(1), kLeastChunkLines);
  const int64_t channels = ceil_div(out.size(1), ceil_div(window, lines));
  for (int64_t first = 0; first < out.size(1); first += channels) {
    const Unfolded unfolded(geometry, windows.slice(geometry.dims + 1, first, first + channels));
    write({dtype, by_filter, unfolded.matrix().t()},
          geometry.in_window_order(out.slice(1, first, first + channels), 1));
  }
  return out;
}

at::Tensor input_gradient(const Geometry& geometry, const at::Tensor& gradient,
                          const at::Tensor& input, const at::Tensor& weight) {
  // At a stride of 1 it is a convolution itself, with the weight reversed.
  Geometry reverse = geometry;
  reverse.input_sizes = gradient.sizes().vec();
  std::swap(reverse.weight_sizes[0], reverse.weight_sizes[1]);
  c10::DimVector spatial;
  for (int64_t d = 0; d < geometry.dims; ++d) {
    reverse.padding[d] = geometry.dilation[d] * (weight.size(d + 2) - 1) - geometry.padding[d];
    spatial.push_back(d + 2);
  }
  const at::ScalarType dtype = gradient.scalar_type();
  if (std::ranges::count(geometry.stride, 1) == geometry.dims && is_ours(reverse, dtype)) {
    return convolve(reverse, dtype, gradient, weight.flip(spatial).transpose(0, 1), {});
  }
  const auto wide =
      at::convolution_backward(gradient.to(at::kFloat), input.to(at::kFloat), weight.to(at::kFloat),
                               std::nullopt, geometry.stride, geometry.padding, geometry.dilation,
                               false, c10::DimVector(geometry.dims, 0), 1, {true, false, false});
  return std::get<0>(wide).to(dtype);
}

}  // namespace

Results convolution(const Call& call) {
  const bool transposed = call.args[6].toBool();
  const int64_t groups = call.args[8].toInt();
  return transposed ? Results{} : forward(call, groups);
}

Results conv_nd(const Call& call) {
  const int64_t groups = call.args[6].toInt();
  return groups != 1 ? Results{} : forward(call, groups);
}

Results convolution_backward(const Call& call) {
  const at::Tensor& input = call.args[1].toTensor();
  const at::Tensor& weight = call.args[2].toTensor();
  const Geometry geometry(input, weight, call.args.subspan(4));
  const bool transposed = call.args[7].toBool();
  const int64_t groups = call.args[9].toInt();
  const c10::List<bool> wanted = call.args[10].toBoolList();
  if (transposed || wanted.size() != 3 || !is_ours(geometry, call.dtype, groups) ||
      !call.args[0].toTensor().sizes().equals(geometry.out_sizes())) {
    return {};
  }
  const at::Tensor gradient = call.args[0].toTensor().contiguous(geometry.format);
  Results results(3);
  if (wanted[0]) {
    results[0] = groups == 1 ? input_gradient(geometry, gradient, input, weight)
                             : depthwise_input_gradient(geometry, gradient, weight);
  }
  if (wanted[1]) {
    results[1] =
        (groups == 1 ? weight_gradient : depthwise_weight_gradient)(geometry, gradient, input);
  }
  if (wanted[2]) {
    results[2] = gradient.flatten(2).sum(c10::IntArrayRef{0, 2}, false, at::kFloat).to(call.dtype);
  }
  return results;
}

}  // namespace castwise::cpu
