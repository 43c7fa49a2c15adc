#include "engine/direct_training.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/custom_function.h>

#include "cpu/ops/products.h"
#include "engine/direct.h"

namespace castwise::engine {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// a @ b, rounded to `dtype` and stored as `stored`. Ordinary ops serve whatever must see them: a
/// double backward, vmap, a dispatch mode.
at::Tensor multiply(const at::Tensor& a, const at::Tensor& b, at::ScalarType dtype,
                    at::ScalarType stored) {
  const std::array<c10::IValue, 2> operands{a, b};
  if (needs_gradients(operands) || !can_read_directly(operands, dtype)) {
    return a.to(dtype).mm(b.to(dtype)).to(stored);
  }
  const cpu::TensorProduct product{dtype, a, b};
  at::Tensor out = at::detail::empty_cpu(product.sizes(), stored);
  product.write_to(out);
  return out;
}

struct DirectLinear : torch::autograd::Function<DirectLinear> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            bool transposed) {
    context->save_for_backward({weight.requires_grad() ? input : at::Tensor{},
                                input.requires_grad() ? weight : at::Tensor{}});
    context->saved_data["transposed"] = transposed;
    context->saved_data["has_bias"] = bias.has_value();
    return cpu::TensorProduct{input.scalar_type(), input, transposed ? weight.t() : weight,
                              bias.value_or(at::Tensor{})}
        .compute();
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const at::Tensor& weight = saved[1];
    const at::Tensor& gradient = gradients[0];
    const at::ScalarType dtype = gradient.scalar_type();
    const bool transposed = context->saved_data["transposed"].toBool();

    variable_list results(4);
    if (context->needs_input_grad(0)) {
      results[0] = multiply(gradient, transposed ? weight : weight.t(), dtype, dtype);
    }
    if (context->needs_input_grad(1)) {
      results[1] = transposed ? multiply(gradient.t(), input, dtype, at::kFloat)
                              : multiply(input.t(), gradient, dtype, at::kFloat);
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      results[2] = gradient.sum(0);
    }
    return results;
  }
};

}  // namespace

at::Tensor product_with_gradients(const at::Tensor& input, const at::Tensor& weight,
                                  const at::Tensor& bias, bool transposed) {
  return DirectLinear::apply(input, weight, bias.defined() ? std::optional(bias) : std::nullopt,
                             transposed);
}

}  // namespace castwise::engine
