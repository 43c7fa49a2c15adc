// Dense convolutions in 1, 2 and 3 dimensions, as products of the weight with unfolded windows.
#pragma once

#include "cpu/ops/ops.h"

namespace castwise::cpu {

/// For aten::_convolution. Declines what PyTorch's fp32 kernel does better: grouped, transposed and
/// narrow convolutions.
Results convolution(const Call& call);

/// The same for aten::conv1d, conv2d and conv3d, whose inputs may be fp32 here.
Results conv_nd(const Call& call);

Results convolution_backward(const Call& call);

/// The layout of the results of PyTorch's own 16-bit kernel, which compiled code relies on.
std::optional<at::MemoryFormat> convolution_format(const Call& call);
std::optional<at::MemoryFormat> convolution_backward_format(const Call& call);

}  // namespace castwise::cpu
