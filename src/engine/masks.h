// A finite mask stays finite in a 16-bit dtype. Infinities and NaN stay what they are.
#pragma once

#include <ATen/core/ivalue.h>

namespace castwise::engine {

/// Clamps a number, or a tensor without dimensions, to the range of `dtype`.
void saturate_fill(c10::IValue& fill, at::ScalarType dtype);

/// Casts a mask that will be added to scores. Its negative values stop at half the range, to leave
/// room for the score; a positive overflow is no mask, and stays visible.
at::Tensor narrow_added_mask(const at::Tensor& mask, at::ScalarType dtype);

}  // namespace castwise::engine
