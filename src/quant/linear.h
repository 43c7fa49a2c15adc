// The product with a 4-bit weight, and decoding one.
#pragma once

#include "quant/weight.h"

namespace castwise::quant {

/// The arguments of castwise::linear_4bit that follow the weight's.
enum LinearArgument : uint8_t {
  kInput = Weight::kArguments,
  kBias,
  kComputeDtype,
  kOutDtype,
  kTransposed,
  kLinearArguments,
};

/// input @ weight.T + bias, or with `transposed` input @ weight + bias. The operands and the result
/// are rounded to the compute dtype; both dtypes default to the input's.
class Linear {
 public:
  /// Throws c10::ValueError if the arguments do not fit each other.
  explicit Linear(std::span<const c10::IValue> args);

  at::Tensor empty_result() const;
  at::Tensor on_cpu() const;
  at::Tensor in_aten_ops() const;

 private:
  int64_t depth() const { return transposed_ ? weight_.rows : weight_.cols; }
  int64_t width() const { return transposed_ ? weight_.cols : weight_.rows; }

  Weight weight_;
  at::Tensor input_;
  at::Tensor bias_;
  at::ScalarType compute_dtype_;
  at::ScalarType out_dtype_;
  bool transposed_;
};

at::Tensor dequantize(const Weight& weight, at::ScalarType dtype);

}  // namespace castwise::quant
