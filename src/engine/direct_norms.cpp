#include <ATen/ops/layer_norm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/rms_norm.h>
#include <c10/core/impl/COW.h>
#include <torch/csrc/autograd/custom_function.h>

#include <mutex>

#include "engine/by_rows.h"
#include "engine/write_watch.h"

namespace castwise::engine {
namespace {

using Arguments = std::span<const c10::IValue>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

using Parameter = std::optional<at::Tensor>;

Parameter widened(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return std::nullopt;
  return value.toTensor().to(at::kFloat);
}

/// Both schemas begin with input, normalized_shape, weight.
bool goes_by_rows(Arguments args) {
  const at::Tensor& input = args[0].toTensor();
  const c10::DimVector shape = args[1].toDimVector();
  return is_large_and_narrow(input) && shape.size() == 1 && shape[0] == input.size(-1);
}

template <class Norm>
at::Tensor normalize(const at::Tensor& input, const Norm& norm) {
  return by_rows(input.sizes(), at::kFloat, [&](const at::Tensor& out, const auto& rows) {
    out.copy_(norm(rows(input).to(at::kFloat), rows));
  });
}

/// It saves the 16-bit input, which is half of what a cast would leave for the backward pass.
struct WideningLayerNorm : torch::autograd::Function<WideningLayerNorm> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const Parameter& weight, const Parameter& bias, double epsilon) {
    c10::DimVector sizes(input.sizes());
    sizes.back() = 1;
    const at::Tensor means = at::detail::empty_cpu(sizes, at::kFloat);
    const at::Tensor scales = at::detail::empty_cpu(sizes, at::kFloat);
    context->save_for_backward(
        {input, weight.value_or(at::Tensor{}), bias.value_or(at::Tensor{}), means, scales});
    return normalize(input, [&](const at::Tensor& wide, const auto& rows) {
      auto [out, mean, scale] = at::native_layer_norm(wide, wide.size(1), weight, bias, epsilon);
      rows(means).copy_(mean);
      rows(scales).copy_(scale);
      return out;
    });
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const at::Tensor gradient = gradients[0].contiguous();
    const auto derive = [&](const auto& rows) {
      const auto is_wanted = [&](size_t i) {
        return saved[i].defined() && saved[i].requires_grad();
      };
      const auto [of_input, of_weight, of_bias] = at::native_layer_norm_backward(
          rows(gradient), rows(input).to(at::kFloat), input.size(-1), rows(saved[3]),
          rows(saved[4]), saved[1], saved[2], {true, is_wanted(1), is_wanted(2)});
      return variable_list{of_input, of_weight, of_bias, at::Tensor{}};
    };
    const std::array<c10::IValue, 4> operands{gradient, input, saved[1], saved[2]};
    if (needs_gradients(operands) || !can_read_directly(operands, input.scalar_type())) {
      return derive(std::identity{});
    }
    variable_list totals(4);
    totals[0] =
        by_rows(input.sizes(), input.scalar_type(), [&](const at::Tensor& out, const auto& rows) {
          const variable_list part = derive(rows);
          out.copy_(part[0]);
          for (const size_t i : {1, 2}) {
            totals[i] = totals[i].defined() ? totals[i].add_(part[i]) : part[i];
          }
        });
    return totals;
  }
};

at::Tensor layer_norm(Arguments args, at::ScalarType /*dtype*/) {
  if (!goes_by_rows(args)) return {};
  const Parameter weight = widened(args[2]);
  const Parameter bias = widened(args[3]);
  return normalize(args[0].toTensor(), [&](const at::Tensor& wide, const auto& /*rows*/) {
    return at::layer_norm(wide, wide.size(1), weight, bias, args[4].toDouble());
  });
}

/// What a cast would leave for the backward pass: values that no later write changes. An activation
/// shares its memory until it is written. That write moves it, so it must have no alias.
at::Tensor snapshot_of(const at::Tensor& input) {
  static std::mutex marking;  // PyTorch takes no lock, and two threads may share an activation.
  const std::scoped_lock lock(marking);
  if (input.is_leaf()) return input.clone();
  const size_t saved_by_relu = input.grad_fn()->name() == "ReluBackward0" ? 1 : 0;
  const bool can_share =
      is_private(input.storage()) && !may_have_alias(input, /*references=*/2, saved_by_relu) &&
      c10::impl::cow::has_simple_data_ptr(*input.storage().unsafeGetStorageImpl());
  return can_share ? input._lazy_clone() : input.clone();
}

at::Tensor trained_layer_norm(Arguments args, at::ScalarType /*dtype*/) {
  if (!goes_by_rows(args) || args[0].toTensor().is_inference()) return {};
  return WideningLayerNorm::apply(snapshot_of(args[0].toTensor()), widened(args[2]),
                                  widened(args[3]), args[4].toDouble());
}

at::Tensor rms_norm(Arguments args, at::ScalarType /*dtype*/) {
  if (!goes_by_rows(args)) return {};
  const Parameter weight = widened(args[2]);
  return normalize(args[0].toTensor(), [&](const at::Tensor& wide, const auto& /*rows*/) {
    return at::rms_norm(wide, wide.size(1), weight, args[3].toOptional<double>());
  });
}

}  // namespace

DirectOp find_norm(std::string_view name) {
  if (name == "aten::layer_norm") return {layer_norm, trained_layer_norm};
  if (name == "aten::rms_norm") return {rms_norm};
  return {};
}

}  // namespace castwise::engine
