// The memory layout of a convolution's results. It is the one that PyTorch's own 16-bit kernel
// would give: `view` and compiled code rely on it, and it depends on the sizes and on the CPU.
#pragma once

#include "cpu/ops/windows.h"

namespace castwise::cpu {

/// `input` and `weight` may be fp32, and count as if cast to `dtype`. For one dimension,
/// channels-last means that of two dimensions with a height of 1.
at::MemoryFormat stock_format(const Geometry& geometry, at::ScalarType dtype,
                              const at::Tensor& input, const at::Tensor& weight, bool transposed,
                              int64_t groups, c10::IntArrayRef output_padding = {0});

/// Copies only if it must. A bias's gradient, or any tensor without a `format`, keeps its layout.
at::Tensor in_format(const at::Tensor& tensor, at::ScalarType dtype,
                     std::optional<at::MemoryFormat> format);

}  // namespace castwise::cpu
