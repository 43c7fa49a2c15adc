// Depthwise convolution in 1 and 2 dimensions, on tensors whose channels come first.
#pragma once

#include "cpu/ops/ops.h"
#include "cpu/ops/windows.h"

namespace castwise::cpu {

/// For a valid geometry.
bool is_our_depthwise(const Geometry& geometry, int64_t groups);

at::Tensor depthwise_forward(const Geometry& geometry, const at::Tensor& input,
                             const at::Tensor& weight, const at::Tensor& bias);
at::Tensor depthwise_input_gradient(const Geometry& geometry, const at::Tensor& gradient,
                                    const at::Tensor& weight);
at::Tensor depthwise_weight_gradient(const Geometry& geometry, const at::Tensor& gradient,
                                     const at::Tensor& input);

}  // namespace castwise::cpu
