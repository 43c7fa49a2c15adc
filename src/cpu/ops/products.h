// The matmul on tensors.
#pragma once

#include "cpu/ops/ops.h"
#include "cpu/ops/purpose.h"

namespace castwise::cpu {

/// Zero for a dimension that broadcasts. So is the stride of any dimension of size 1: it is
/// arbitrary, and must not sway the choice of route.
int64_t stride_from_end(const at::Tensor& tensor, int64_t back);

/// The last two dimensions. It asks for no mutable pointer, which would empty the weight cache.
Matrix input_matrix(const at::Tensor& tensor);

/// beta * addend + alpha * a @ b, on two matrices or two batches of them. The addend broadcasts,
/// and may be undefined. Each input is of the product's dtype, or is fp32 and is rounded as it is
/// read.
struct TensorProduct {
  at::ScalarType dtype;
  at::Tensor a;
  at::Tensor b;
  at::Tensor addend = {};
  float beta = 1;
  float alpha = 1;
  Purpose purpose = Purpose::kUnknown;
  /// Whether the addend and `out` are fp32 parts of a longer sum, which are not rounded.
  bool is_partial = false;

  /// Whether the shapes agree and none is empty.
  bool is_valid() const;
  /// Whether it is valid, and oneDNN would not be faster.
  bool is_ours() const;
  c10::DimVector sizes() const;

  /// `out` has the product's sizes, its dtype or fp32, any strides, and no overlap with an input.
  void write_to(const at::Tensor& out) const;
  /// The result is stored in the product's dtype, or in fp32.
  at::Tensor compute(std::optional<at::ScalarType> stored = {}) const;
};

// Each serves the op's in-place and out= forms too.
Results mm(const Call& call);
Results bmm(const Call& call);
Results addmm(const Call& call);
Results baddbmm(const Call& call);
Results addmv(const Call& call);
Results addbmm(const Call& call);
Results addmm_activation(const Call& call);

}  // namespace castwise::cpu
