#include "cpu/ops/products.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/gelu.h>

#include "cpu/matmul.h"
#include "cpu/runtime.h"

namespace castwise::cpu {
namespace {

Matrix matrix_of(const at::Tensor& tensor, const void* data) {
  return {const_cast<void*>(data), element_of(tensor.scalar_type()), stride_from_end(tensor, 2),
          stride_from_end(tensor, 1)};
}

/// The arguments of an op like addmm(self, a, b, *, beta, alpha), if its scalars are plain numbers.
std::optional<TensorProduct> with_addend(const Call& call) {
  const auto is_real = [](const c10::IValue& value) { return value.isInt() || value.isDouble(); };
  if (!is_real(call.args[3]) || !is_real(call.args[4])) return std::nullopt;
  return TensorProduct{call.dtype,
                       call.args[1].toTensor(),
                       call.args[2].toTensor(),
                       call.args[0].toTensor(),
                       call.args[3].toScalar().toFloat(),
                       call.args[4].toScalar().toFloat()};
}

Results compute_if_ours(std::optional<TensorProduct> product, int64_t dims) {
  if (!product || product->a.dim() != dims || !product->is_ours()) return {};
  // A bias marks a layer, as GPT-2 writes it and as compiled code calls it.
  if (dims == 2)
    product->purpose = purpose_of_matrices(product->addend.defined() && product->addend.dim() == 1);
  return {product->compute()};
}

Results without_addend(const Call& call, int64_t dims) {
  return compute_if_ours(
      TensorProduct{call.dtype, call.args[0].toTensor(), call.args[1].toTensor()}, dims);
}

}  // namespace

int64_t stride_from_end(const at::Tensor& tensor, int64_t back) {
  const int64_t dim = tensor.dim() - back;
  return dim < 0 || tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
}

Matrix input_matrix(const at::Tensor& tensor) { return matrix_of(tensor, tensor.const_data_ptr()); }

bool TensorProduct::is_valid() const {
  const int64_t dims = a.dim();
  return (dims == 2 || dims == 3) && b.dim() == dims && a.size(-1) == b.size(-2) &&
         (dims == 2 || a.size(0) == b.size(0)) && a.numel() > 0 && b.numel() > 0 &&
         (!addend.defined() || at::is_expandable_to(addend.sizes(), sizes()));
}

bool TensorProduct::is_ours() const {
  return is_valid() && (std::min(a.size(-2), b.size(-1)) <= kFewRows ||
                        onednn_support(dtype) != Native::kMatrixUnits);
}

c10::DimVector TensorProduct::sizes() const {
  c10::DimVector result(a.sizes());
  result.back() = b.size(-1);
  return result;
}

void TensorProduct::write_to(const at::Tensor& out) const {
  const Matrix target = matrix_of(out, out.mutable_data_ptr());
  const bool adds = addend.defined() && beta != 0;
  Product product{.precision = element_of(dtype),
                  .m = a.size(-2),
                  .n = b.size(-1),
                  .k = a.size(-1),
                  .a = input_matrix(a),
                  .b = input_matrix(b),
                  .addend = adds ? input_matrix(addend) : Matrix{},
                  .out = target,
                  .alpha = alpha,
                  .beta = adds ? beta : 0,
                  .is_partial = is_partial,
                  .is_gradient = purpose == Purpose::kGradient};
  product.a.zeros_are_mask = purpose == Purpose::kUnknown || purpose == Purpose::kWeightIsA;
  product.b.zeros_are_mask = purpose == Purpose::kUnknown || purpose == Purpose::kWeightIsB;
  matmul(product, {.count = a.dim() == 3 ? a.size(0) : 1,
                   .a_stride = stride_from_end(a, 3),
                   .b_stride = stride_from_end(b, 3),
                   .addend_stride = adds ? stride_from_end(addend, 3) : 0,
                   .out_stride = stride_from_end(out, 3)});
}

at::Tensor TensorProduct::compute(std::optional<at::ScalarType> stored) const {
  at::Tensor out = at::detail::empty_cpu(sizes(), stored.value_or(dtype));
  prefer_huge_pages(out.mutable_data_ptr(), static_cast<int64_t>(out.nbytes()));
  write_to(out);
  return out;
}

Results mm(const Call& call) { return without_addend(call, 2); }
Results bmm(const Call& call) { return without_addend(call, 3); }
Results addmm(const Call& call) { return compute_if_ours(with_addend(call), 2); }
Results baddbmm(const Call& call) { return compute_if_ours(with_addend(call), 3); }

Results addmv(const Call& call) {
  std::optional<TensorProduct> product = with_addend(call);
  if (!product || product->a.dim() != 2 || product->b.dim() != 1 || product->addend.dim() > 1) {
    return {};
  }
  // As one row: the vector times the transposed matrix.
  product->a = std::exchange(product->b, product->a.t()).unsqueeze(0);
  Results results = compute_if_ours(std::move(product), 2);
  if (!results.empty()) results[0].squeeze_(0);
  return results;
}

Results addbmm(const Call& call) {
  std::optional<TensorProduct> product = with_addend(call);
  if (!product || product->a.dim() != 3 || !product->is_valid()) return {};
  // The batch joins the depth, so that the whole sum is rounded once.
  product->a = product->a.transpose(0, 1).flatten(1);
  product->b = product->b.flatten(0, 1);
  return compute_if_ours(std::move(product), 2);
}

Results addmm_activation(const Call& call) {
  Results results = addmm(call);
  if (results.empty()) return results;
  const bool use_gelu = call.args[5].toBool();
  return {use_gelu ? at::gelu_(results[0]) : results[0].relu_()};
}

}  // namespace castwise::cpu
