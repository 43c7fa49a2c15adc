#include "engine/masks.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cmath>

namespace castwise::engine {
namespace {

double largest(at::ScalarType dtype) {
  return dtype == at::kHalf ? float{std::numeric_limits<at::Half>::max()}
                            : float{std::numeric_limits<at::BFloat16>::max()};
}

bool has_wider_range(const at::Tensor& tensor, at::ScalarType dtype) {
  const at::ScalarType own = tensor.scalar_type();
  return own == at::kFloat || own == at::kDouble || (own == at::kBFloat16 && dtype == at::kHalf);
}

at::Tensor clamp_finite(const at::Tensor& tensor, double low,
                        const std::optional<at::Scalar>& high) {
  // bf16 would round fp16's limit up, past the range.
  const at::Tensor wide = tensor.scalar_type() == at::kBFloat16 ? tensor.to(at::kFloat) : tensor;
  return at::where(wide.isinf(), wide, wide.clamp(low, high));
}

}  // namespace

void saturate_fill(c10::IValue& fill, at::ScalarType dtype) {
  const double limit = largest(dtype);
  if (fill.isDouble() || fill.isInt()) {
    const double value = fill.toScalar().toDouble();
    if (std::isfinite(value) && std::abs(value) > limit) fill = std::copysign(limit, value);
  } else if (fill.isTensor()) {
    const at::Tensor& tensor = fill.toTensor();
    if (tensor.defined() && tensor.dim() == 0 && has_wider_range(tensor, dtype)) {
      fill = clamp_finite(tensor, -limit, limit);
    }
  }
}

at::Tensor narrow_added_mask(const at::Tensor& mask, at::ScalarType dtype) {
  if (!has_wider_range(mask, dtype) || mask.is_nested()) return mask.to(dtype);
  return clamp_finite(mask, -largest(dtype) / 2, std::nullopt).to(dtype);
}

}  // namespace castwise::engine
