#include "engine/direct.h"

#include <algorithm>
#include <atomic>

#include "cpu/ops/products.h"
#include "engine/region.h"
#include "engine/tensors.h"

namespace castwise::engine {
namespace {

using Arguments = std::span<const c10::IValue>;

std::atomic<bool> direct_reads_allowed = false;

at::Tensor only_result(const cpu::Results& results) {
  return results.empty() ? at::Tensor{} : results[0];
}

template <cpu::Attempt Attempt>
at::Tensor as_direct(Arguments args, at::ScalarType dtype) {
  return only_result(Attempt({args, dtype}));
}

/// ATen folds the leading dimensions of a contiguous input into the rows of one product.
at::Tensor folded(const at::Tensor& input, const at::Tensor& matrix, const at::Tensor& bias,
                  at::ScalarType dtype) {
  const bool is_matrix = input.dim() == 2;
  if (input.dim() < 2 || input.numel() == 0 || !(is_matrix || input.is_contiguous())) return {};
  const cpu::TensorProduct product{dtype, is_matrix ? input : input.view({-1, input.size(-1)}),
                                   matrix, bias};
  if (!product.is_valid()) return {};
  at::Tensor out = product.compute();
  c10::DimVector sizes(input.sizes());
  sizes.back() = matrix.size(1);
  out.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return out;
}

at::Tensor linear(Arguments args, at::ScalarType dtype) {
  const at::Tensor& weight = args[1].toTensor();
  const at::Tensor bias = args[2].isTensor() ? args[2].toTensor() : at::Tensor{};
  if (weight.dim() != 2 || (bias.defined() && bias.dim() != 1)) return {};
  return folded(args[0].toTensor(), weight.t(), bias, dtype);
}

at::Tensor matmul(Arguments args, at::ScalarType dtype) {
  return folded(args[0].toTensor(), args[1].toTensor(), {}, dtype);
}

}  // namespace

DirectOp find_direct_op(std::string_view name) {
  if (name == "aten::linear") return linear;
  if (name == "aten::matmul") return matmul;
  if (name == "aten::mm") return as_direct<cpu::mm>;
  if (name == "aten::bmm") return as_direct<cpu::bmm>;
  if (name == "aten::addmm") return as_direct<cpu::addmm>;
  return nullptr;
}

bool can_read_directly(Arguments args, at::ScalarType dtype) {
  const auto is_readable = [&](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return true;
    const at::Tensor& tensor = value.toTensor();
    return tensor.is_cpu() &&
           (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == dtype) &&
           !needs_gradient(tensor) && is_plain(tensor) &&
           tensor.storage().nbytes() >= tensor.nbytes();
  };
  return direct_reads_allowed && cpu::precision_of(dtype) && current_watcher() == Watcher::kNone &&
         std::ranges::all_of(args, is_readable);
}

void allow_direct_reads(bool allowed) { direct_reads_allowed = allowed; }

}  // namespace castwise::engine
