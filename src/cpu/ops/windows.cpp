#include "cpu/ops/windows.h"

#include <ATen/TensorUtils.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "cpu/ops/gather.h"

namespace castwise::cpu {
namespace {

c10::DimVector for_each_dim(const c10::IValue& list, int64_t dims) {
  c10::DimVector values = list.toDimVector();
  if (values.size() == 1) values.assign(dims, int64_t{values[0]});
  return values;
}

}  // namespace

Geometry::Geometry(const at::Tensor& input, const at::Tensor& weight,
                   std::span<const c10::IValue> lists)
    : input_sizes(input.sizes()),
      weight_sizes(weight.sizes()),
      dims(std::max<int64_t>(weight.dim() - 2, 0)),
      stride(for_each_dim(lists[0], dims)),
      padding(for_each_dim(lists[1], dims)),
      dilation(for_each_dim(lists[2], dims)) {}

bool Geometry::is_valid(int64_t groups) const {
  const auto all_from = [&](const c10::DimVector& values, int64_t least) {
    return std::ssize(values) == dims &&
           std::ranges::all_of(values, [&](int64_t value) { return value >= least; });
  };
  return dims >= 1 && dims <= 3 && input_sizes.size() == weight_sizes.size() &&
         c10::multiply_integers(input_sizes) > 0 && c10::multiply_integers(weight_sizes) > 0 &&
         input_sizes[1] == groups * weight_sizes[1] && all_from(stride, 1) &&
         all_from(padding, 0) && all_from(dilation, 1) && c10::multiply_integers(out_sizes()) > 0;
}

c10::DimVector Geometry::out_sizes() const {
  c10::DimVector sizes{input_sizes[0], weight_sizes[0]};
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t span = dilation[d] * (weight_sizes[d + 2] - 1) + 1;
    const int64_t room = input_sizes[d + 2] + 2 * padding[d] - span;
    sizes.push_back(room < 0 ? 0 : room / stride[d] + 1);
  }
  return sizes;
}

at::Tensor Geometry::windows(const at::Tensor& input, at::ScalarType dtype) const {
  c10::DimVector pads;
  for (int64_t d = dims - 1; d >= 0; --d) pads.append(2, padding[d]);
  at::Tensor source = input.to(dtype).contiguous(format);
  if (std::ranges::any_of(pads, [](int64_t pad) { return pad > 0; })) {
    source = at::constant_pad_nd(source, pads);
  }

  c10::DimVector sizes = out_sizes();
  sizes.erase(sizes.begin() + 1);
  sizes.append(weight_sizes.begin() + 1, weight_sizes.end());
  c10::DimVector strides{source.stride(0)};
  for (int64_t d = 0; d < dims; ++d) strides.push_back(source.stride(d + 2) * stride[d]);
  strides.push_back(source.stride(1));
  for (int64_t d = 0; d < dims; ++d) strides.push_back(source.stride(d + 2) * dilation[d]);
  return source.as_strided(sizes, strides);
}

Chunks::Chunks(const Geometry& geometry, int64_t positions, bool joins_images)
    : sizes_(geometry.out_sizes()) {
  sizes_.erase(sizes_.begin() + 1);
  box_.resize(sizes_.size());
  int64_t room = positions;
  for (int64_t d = geometry.dims; d >= 0; --d) {
    const int64_t most = d == 0 && !joins_images ? 1 : std::max<int64_t>(room, 1);
    box_[d] = ceil_div(sizes_[d], ceil_div(sizes_[d], most));
    count_ *= ceil_div(sizes_[d], box_[d]);
    room /= sizes_[d];
  }
}

at::Tensor Chunks::slice(at::Tensor tensor, int64_t first_dim, int64_t chunk) const {
  for (int64_t d = std::ssize(sizes_) - 1; d >= 0; --d) {
    const int64_t boxes = ceil_div(sizes_[d], box_[d]);
    const int64_t first = chunk % boxes * box_[d];
    if (boxes > 1) tensor = tensor.slice(first_dim + d, first, first + box_[d]);
    chunk /= boxes;
  }
  return tensor;
}

at::Tensor Chunks::of_windows(const at::Tensor& windows, int64_t chunk) const {
  return slice(windows, 0, chunk);
}

at::Tensor Chunks::of_output(const at::Tensor& output, int64_t chunk) const {
  return slice(output.transpose(0, 1), 1, chunk);
}

Unfolded::Unfolded(const Geometry& geometry, const at::Tensor& windows) {
  // The order that keeps the input's runs contiguous: the window first, unless channels are last.
  const int64_t half = geometry.dims + 1;
  c10::DimVector order;
  for (int64_t d = 0; d < 2 * half; ++d) {
    order.push_back(geometry.is_channels_last() ? d : (d + half) % (2 * half));
  }
  const at::Tensor view = geometry.in_window_order(windows, half).permute(order);
  const int64_t rows = c10::multiply_integers(view.sizes().slice(0, half));
  const c10::DimVector sizes{rows, view.numel() / rows};

  if (const auto strides = at::detail::computeStride(view.sizes(), view.strides(), sizes)) {
    matrix_ = view.as_strided(sizes, *strides);
  } else {
    auto* copy = memory_.emplace(2 * view.numel()).as<uint16_t>();
    gather(view, copy);
    matrix_ = at::from_blob(copy, sizes, view.options());
  }
  if (geometry.is_channels_last()) matrix_ = matrix_.t();
}

}  // namespace castwise::cpu
