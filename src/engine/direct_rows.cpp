#include "engine/direct_rows.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>
#include <torch/csrc/autograd/custom_function.h>

#include "engine/tensors.h"

namespace castwise::engine {
namespace {

using Arguments = std::span<const c10::IValue>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A smaller copy stays in the cache anyway.
constexpr int64_t kLeastElements = 1 << 20;
constexpr int64_t kElementsPerThread = 1 << 16;

bool is_large_and_narrow(const at::Tensor& input) {
  return is_16_bit(input.scalar_type()) && input.numel() >= kLeastElements && input.is_contiguous();
}

/// Makes a tensor of `sizes`, by calling fill(rows) for one range of its rows after another.
/// rows(tensor) is that range of any contiguous tensor of the same sizes.
template <class Fill>
at::Tensor by_rows(c10::IntArrayRef sizes, at::ScalarType dtype, const Fill& fill) {
  const at::Tensor out = at::detail::empty_cpu(sizes, dtype);
  const int64_t width = sizes.back();
  const int64_t step = at::get_num_threads() * std::max<int64_t>(kElementsPerThread / width, 1);
  for (int64_t row = 0; row < out.numel() / width; row += step) {
    const auto rows = [&](const at::Tensor& tensor) {
      return tensor.view({-1, width}).slice(0, row, row + step);
    };
    fill(rows(out), rows);
  }
  return out;
}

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
  if (!WithGradients) return WideningSoftmax<Log>::compute(input);
  // Checkpointing demands the same saved tensors twice, and only one pass may be watched.
  return at::SavedTensorDefaultHooks::get_hooks() ? at::Tensor{}
                                                  : WideningSoftmax<Log>::apply(input);
}

std::optional<at::Tensor> widened(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return std::nullopt;
  return value.toTensor().to(at::kFloat);
}

/// Both schemas begin with input, normalized_shape, weight.
template <class Norm>
at::Tensor normalize(Arguments args, const Norm& norm) {
  const at::Tensor& input = args[0].toTensor();
  const c10::DimVector shape = args[1].toDimVector();
  if (!is_large_and_narrow(input) || shape.size() != 1 || shape[0] != input.size(-1)) return {};
  const std::optional<at::Tensor> weight = widened(args[2]);
  return by_rows(input.sizes(), at::kFloat, [&](const at::Tensor& out, const auto& rows) {
    out.copy_(norm(rows(input).to(at::kFloat), shape, weight));
  });
}

at::Tensor layer_norm(Arguments args, at::ScalarType /*dtype*/) {
  return normalize(args, [&](const at::Tensor& rows, c10::IntArrayRef shape, const auto& weight) {
    return at::layer_norm(rows, shape, weight, widened(args[3]), args[4].toDouble());
  });
}

at::Tensor rms_norm(Arguments args, at::ScalarType /*dtype*/) {
  return normalize(args, [&](const at::Tensor& rows, c10::IntArrayRef shape, const auto& weight) {
    return at::rms_norm(rows, shape, weight, args[3].toOptional<double>());
  });
}

}  // namespace

DirectOp find_row_op(std::string_view name) {
  if (name == "aten::softmax") return {softmax<false, false>, softmax<false, true>};
  if (name == "aten::log_softmax") return {softmax<true, false>, softmax<true, true>};
  if (name == "aten::layer_norm") return {layer_norm};
  if (name == "aten::rms_norm") return {rms_norm};
  return {};
}

}  // namespace castwise::engine
