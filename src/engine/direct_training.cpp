#include "engine/direct_training.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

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
  const cpu::Purpose purpose = cpu::purpose_of_matrices(/*is_layer=*/false);
  return cpu::TensorProduct{.dtype = dtype, .a = a, .b = b, .purpose = purpose}.compute(stored);
}

struct DirectLinear : torch::autograd::Function<DirectLinear> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const std::optional<at::Tensor>& copy, bool transposed) {
    context->save_for_backward({input});
    context->saved_data["copy"] = copy;
    context->saved_data["transposed"] = transposed;
    context->saved_data["has_bias"] = bias.has_value();
    const at::Tensor& matrix = copy ? *copy : weight;
    return cpu::TensorProduct{.dtype = input.scalar_type(),
                              .a = input,
                              .b = transposed ? matrix.t() : matrix,
                              .addend = bias.value_or(at::Tensor{}),
                              .purpose = cpu::Purpose::kWeightIsB}
        .compute();
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
    const at::Tensor input = context->get_saved_variables()[0];
    const at::Tensor& gradient = gradients[0];
    const at::ScalarType dtype = gradient.scalar_type();
    const bool transposed = context->saved_data["transposed"].toBool();

    // The copy gets none. It is an input so that a double backward can reach the weight through it.
    variable_list results(5);
    if (context->needs_input_grad(0)) {
      const at::Tensor& copy = context->saved_data["copy"].toTensor();
      results[0] = multiply(gradient, transposed ? copy : copy.t(), dtype, dtype);
    }
    // A saved variable would stay until the weight's gradient had been allocated beside it.
    if (!torch::autograd::get_current_graph_task_keep_graph())
      context->saved_data["copy"] = c10::IValue();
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
                                  const std::optional<at::Tensor>& copy,
                                  const std::optional<at::Tensor>& bias, bool transposed) {
  return DirectLinear::apply(input, weight, bias, copy, transposed);
}

}  // namespace castwise::engine
