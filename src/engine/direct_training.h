// A product whose fp32 weight is read directly in the backward pass too. Training then keeps no
// 16-bit copy of the weight, and casts neither it nor its gradient.
#pragma once

#include <ATen/core/Tensor.h>

namespace castwise::engine {

/// input @ weight + bias, or with `transposed` input @ weight.T + bias. The input is a contiguous
/// matrix, and it and the bias, a vector or undefined, have the 16-bit dtype. The result and the
/// gradients are bit for bit those of the same product on a cast weight.
at::Tensor product_with_gradients(const at::Tensor& input, const at::Tensor& weight,
                                  const at::Tensor& bias, bool transposed);

}  // namespace castwise::engine
