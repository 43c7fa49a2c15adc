// A product that writes its fp32 weight's gradient directly, instead of casting a 16-bit one.
#pragma once

#include <ATen/core/Tensor.h>

namespace castwise::engine {

/// input @ weight + bias, or with `transposed` input @ weight.T + bias. The input is a contiguous
/// matrix, and it and the bias, a vector, have the 16-bit dtype. `copy` is the weight's cast, which
/// only an input that needs a gradient needs. The result and the gradients are bit for bit those of
/// the same product on a cast weight.
at::Tensor product_with_gradients(const at::Tensor& input, const at::Tensor& weight,
                                  const std::optional<at::Tensor>& copy,
                                  const std::optional<at::Tensor>& bias, bool transposed);

}  // namespace castwise::engine
