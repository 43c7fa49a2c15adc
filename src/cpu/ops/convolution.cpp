#include "cpu/ops/convolution.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/convolution_backward.h>

#include <algorithm>

#include "cpu/ops/depthwise.h"
#include "cpu/ops/layout.h"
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

/// Sets the layout to compute in, given that of the results. False if no kernel of ours has it.
bool adopt(Geometry& geometry, at::MemoryFormat format, int64_t groups) {
  if (geometry.dims > 1) geometry.format = format;
  return groups == 1 || !geometry.is_channels_last();
}

/// `out` has the product's elements in order, with any sizes.
void write(const TensorProduct& product, const at::Tensor& out) {
  if (at::detail::computeStride(out.sizes(), out.strides(), product.sizes())) {
    product.write_to(out.view(product.sizes()));
  } else {
    out.copy_(product.compute().view(out.sizes()));
  }
}

/// The positions in a chunk whose windows have this many values.
int64_t positions_for(int64_t window) {
  return std::max(kChunkElements / window, kLeastChunkLines);
}

at::Tensor convolve(const Geometry& geometry, at::ScalarType dtype, const at::Tensor& input,
                    const at::Tensor& weight, const at::Tensor& bias, Purpose purpose) {
  const at::Tensor out = at::detail::empty_cpu(geometry.out_sizes(), dtype, false, geometry.format);
  const at::Tensor windows = geometry.windows(input, dtype);
  const at::Tensor filters = geometry.in_window_order(weight, 1).flatten(1);
  const at::Tensor addend = bias.defined() ? bias.unsqueeze(1) : bias;

  // Images share a product only where that is free, or where one alone is too small.
  const int64_t per_image = out.numel() / (out.size(0) * out.size(1));
  const Chunks chunks(geometry, positions_for(filters.size(1)),
                      geometry.is_channels_last() || per_image < kLeastChunkLines);
  const int64_t cost = out.numel() / chunks.count() * filters.size(1);
  deal(chunks.count(), cost, [&](int64_t begin, int64_t end) {
    const c10::impl::ExcludeDispatchKeyGuard on_this_thread(kAboveKernels);
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const Unfolded unfolded(geometry, chunks.of_windows(windows, chunk));
      write({.dtype = dtype,
             .a = filters,
             .b = unfolded.matrix(),
             .addend = addend,
             .purpose = purpose},
            chunks.of_output(out, chunk));
    }
  });
  return out;
}

/// Both schemas begin with input, weight, bias, stride, padding, dilation.
Results forward(const Call& call, int64_t groups) {
  const at::Tensor& input = call.args[0].toTensor();
  const at::Tensor& weight = call.args[1].toTensor();
  const at::Tensor bias = call.args[2].isTensor() ? call.args[2].toTensor() : at::Tensor{};
  Geometry geometry(input, weight, call.args.subspan(3));
  if (!is_ours(geometry, call.dtype, groups)) return {};
  if (bias.defined() && bias.sizes() != weight.sizes().slice(0, 1)) return {};
  const at::MemoryFormat format = stock_format(geometry, call.dtype, input, weight, false, groups);
  if (!adopt(geometry, format, groups)) return {};
  const at::Tensor out =
      groups == 1 ? convolve(geometry, call.dtype, input, weight, bias, Purpose::kWeightIsA)
                  : depthwise_forward(geometry, input, weight, bias);
  return {in_format(out, call.dtype, format)};
}

/// The chunks' parts add up in fp32, so that every sum is rounded once.
at::Tensor weight_gradient(const Geometry& geometry, const at::Tensor& gradient,
                           const at::Tensor& input) {
  const at::ScalarType dtype = gradient.scalar_type();
  const at::Tensor windows = geometry.windows(input, dtype);
  const int64_t window = c10::multiply_integers(c10::IntArrayRef(geometry.weight_sizes).slice(1));
  // Each chunk reads and writes all the sums, which takes longer chunks to repay.
  const Chunks chunks(geometry, 2 * positions_for(window), true);
  const bool in_parts = chunks.count() > 1;
  const at::Tensor out = at::detail::empty_cpu(geometry.weight_sizes, in_parts ? at::kFloat : dtype,
                                               false, geometry.format);
  const at::Tensor sums = geometry.in_window_order(out, 1).view({-1, window});
  for (int64_t chunk = 0; chunk < chunks.count(); ++chunk) {
    const Unfolded unfolded(geometry, chunks.of_windows(windows, chunk));
    TensorProduct{.dtype = dtype,
                  .a = chunks.of_output(gradient, chunk).flatten(1),
                  .b = unfolded.matrix().t(),
                  .addend = chunk == 0 ? at::Tensor{} : sums,
                  .purpose = Purpose::kGradient,
                  .is_partial = in_parts}
        .write_to(sums);
  }
  return out.to(dtype);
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
    return convolve(reverse, dtype, gradient, weight.flip(spatial).transpose(0, 1), {},
                    Purpose::kGradient);
  }
  const auto wide =
      at::convolution_backward(gradient.to(at::kFloat), input.to(at::kFloat), weight.to(at::kFloat),
                               std::nullopt, geometry.stride, geometry.padding, geometry.dilation,
                               false, c10::DimVector(geometry.dims, 0), 1, {true, false, false});
  return std::get<0>(wide);
}

/// `options` are stride, padding, dilation, transposed, output_padding and groups.
std::optional<at::MemoryFormat> format_of(const at::Tensor& input, const at::Tensor& weight,
                                          std::span<const c10::IValue> options) {
  if (input.dim() != weight.dim() || input.dim() < 3 || input.numel() == 0) return std::nullopt;
  return stock_format(Geometry(input, weight, options), input.scalar_type(), input, weight,
                      options[3].toBool(), options[5].toInt(), options[4].toDimVector());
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
  Geometry geometry(input, weight, call.args.subspan(4));
  const bool transposed = call.args[7].toBool();
  const int64_t groups = call.args[9].toInt();
  const c10::List<bool> wanted = call.args[10].toBoolList();
  if (transposed || wanted.size() != 3 || !is_ours(geometry, call.dtype, groups) ||
      !call.args[0].toTensor().sizes().equals(geometry.out_sizes())) {
    return {};
  }
  const at::MemoryFormat format = stock_format(geometry, call.dtype, input, weight, false, groups);
  if (!adopt(geometry, format, groups)) return {};
  const at::Tensor gradient = call.args[0].toTensor().contiguous(geometry.format);
  Results results(3);
  if (wanted[0]) {
    results[0] = groups == 1 ? input_gradient(geometry, gradient, input, weight)
                             : depthwise_input_gradient(geometry, gradient, weight);
    results[0] = in_format(results[0], call.dtype, format);
  }
  if (wanted[1]) {
    results[1] =
        (groups == 1 ? weight_gradient : depthwise_weight_gradient)(geometry, gradient, input);
    results[1] = in_format(results[1], call.dtype, format);
  }
  if (wanted[2]) {
    results[2] = gradient.flatten(2).sum(c10::IntArrayRef{0, 2}, false, at::kFloat).to(call.dtype);
  }
  return results;
}

std::optional<at::MemoryFormat> convolution_format(const Call& call) {
  return format_of(call.args[0].toTensor(), call.args[1].toTensor(), call.args.subspan(3));
}

std::optional<at::MemoryFormat> convolution_backward_format(const Call& call) {
  return format_of(call.args[1].toTensor(), call.args[2].toTensor(), call.args.subspan(4));
}

}  // namespace castwise::cpu
