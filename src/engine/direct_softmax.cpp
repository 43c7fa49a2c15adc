#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <torch/csrc/autograd/custom_function.h>

#include "engine/by_rows.h"

namespace castwise::engine {
namespace {

using Arguments = std::span<const c10::IValue>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <bool Log>
struct WideningSoftmax : torch::autograd::Function<WideningSoftmax<Log>> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static at::Tensor compute(const at::Tensor& input) {
    return by_rows(input.sizes(), at::kFloat, [&](const at::Tensor& part, const auto& rows) {
      at::Tensor out = part;  // NOLINT(performance-unnecessary-copy-initialization): not const.
      (Log ? at::_log_softmax_out : at::_softmax_out)(out, rows(input).to(at::kFloat), 1, false);
    });
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input) {
    at::Tensor out = compute(input);
    context->save_for_backward({out});
    context->saved_data["dtype"] = input.scalar_type();
    return out;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
    const at::Tensor out = context->get_saved_variables()[0];
    const at::Tensor gradient = gradients[0].contiguous();
    const at::ScalarType dtype = context->saved_data["dtype"].toScalarType();
    const auto derive = Log ? at::_log_softmax_backward_data : at::_softmax_backward_data;
    const std::array<c10::IValue, 2> operands{gradient, out};
    if (needs_gradients(operands) || !can_read_directly(operands, dtype)) {
      return {derive(gradient, out, -1, at::kFloat).to(dtype)};
    }
    return {by_rows(out.sizes(), dtype, [&](const at::Tensor& result, const auto& rows) {
      result.copy_(derive(rows(gradient), rows(out), 1, at::kFloat));
    })};
  }
};

template <bool Log, bool WithGradients>
at::Tensor softmax(Arguments args, at::ScalarType /*dtype*/) {
  const at::Tensor& input = args[0].toTensor();
  if (!is_large_and_narrow(input) || !args[1].isInt()) return {};
  if (args[1].toInt() != -1 && args[1].toInt() != input.dim() - 1) return {};
  return WithGradients ? WideningSoftmax<Log>::apply(input) : WideningSoftmax<Log>::compute(input);
}

}  // namespace

DirectOp find_softmax(std::string_view name) {
  if (name == "aten::softmax") return {softmax<false, false>, softmax<false, true>};
  if (name == "aten::log_softmax") return {softmax<true, false>, softmax<true, true>};
  return {};
}

}  // namespace castwise::engine
