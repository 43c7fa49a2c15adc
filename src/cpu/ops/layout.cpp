#include "cpu/ops/layout.h"

#include <ATen/native/ConvUtils.h>

namespace castwise::cpu {
namespace {

/// The sizes and strides of `tensor` in another dtype. Its data must not be read.
at::Tensor described_as(const at::Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype) return tensor;
  at::Tensor description = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  description.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  return description;
}

bool is_channels_first(const at::Tensor& tensor) {
  return tensor.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

}  // namespace

at::MemoryFormat stock_format(const Geometry& geometry, at::ScalarType dtype,
                              const at::Tensor& input, const at::Tensor& weight, bool transposed,
                              int64_t groups, c10::IntArrayRef output_padding) {
  // PyTorch runs one dimension as two, on a contiguous input.
  const bool is_line = geometry.dims == 1;
  const at::Tensor filters = is_line ? weight.unsqueeze(2) : weight;
  if (is_channels_first(input) && is_channels_first(filters)) return at::MemoryFormat::Contiguous;

  const auto symbolic = c10::fromIntArrayRefSlow;
  const at::Tensor narrow = described_as(input, dtype);
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      narrow, described_as(weight, dtype), std::nullopt, symbolic(geometry.stride),
      symbolic(geometry.padding), symbolic(geometry.dilation), transposed, symbolic(output_padding),
      groups, std::nullopt);
  // A line's input has no say, so the filters stand in for it.
  return at::native::_determine_backend_memory_format(is_line ? filters : narrow, filters, backend);
}

at::Tensor in_format(const at::Tensor& tensor, at::ScalarType dtype,
                     std::optional<at::MemoryFormat> format) {
  if (!format || tensor.dim() < 3) return tensor.to(dtype);
  if (tensor.dim() == 3 && format == at::MemoryFormat::ChannelsLast) {
    return in_format(tensor.unsqueeze(2), dtype, format).squeeze(2);
  }
  if (tensor.scalar_type() == dtype) return tensor.contiguous(*format);
  return tensor.to(dtype, /*non_blocking=*/false, /*copy=*/true, format);
}

}  // namespace castwise::cpu
