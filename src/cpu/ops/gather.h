#pragma once

#include <ATen/core/Tensor.h>

namespace castwise::cpu {

/// Copies a view of 16-bit elements into contiguous memory. On the short runs of a convolution's
/// windows it is several times faster than `copy_`.
void gather(const at::Tensor& view, uint16_t* target);

}  // namespace castwise::cpu
