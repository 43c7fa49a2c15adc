#include "engine/apply.h"

#include "engine/cast_call.h"
#include "engine/encoder_layer.h"
#include "engine/masks.h"
#include "engine/tensors.h"

namespace castwise::engine {
namespace {

using policy::Quirk;

void saturate_fills(const CastPlan& plan, c10::DeviceType device, std::span<c10::IValue> args) {
  // The fills go into the widest tensor that has dimensions, or failing that into `self`.
  std::optional<at::ScalarType> dtype;
  for (const PlannedArgument& argument : plan.tensors) {
    const c10::IValue& value = args[argument.index];
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.is_floating_point()) continue;
    if (tensor.dim() == 0 && argument.role == policy::Role::kFill) continue;
    if (!is_castable(tensor, device) || !is_16_bit(tensor.scalar_type())) return;
    if (dtype && dtype != tensor.scalar_type()) return;
    dtype = tensor.scalar_type();
  }
  if (!dtype) return;
  for (const size_t index : plan.fills) saturate_fill(args[index], *dtype);
}

/// An explicit dtype wins, unless it is the rule's own.
bool chooses_own_dtype(const CastPlan& plan, std::span<const c10::IValue> args) {
  if (plan.widening_flag) return args[*plan.widening_flag].toBool();
  if (!plan.dtype_argument || args[*plan.dtype_argument].isNone()) return false;
  return plan.rule != Rule::kFp32 || args[*plan.dtype_argument].toScalarType() != at::kFloat;
}

void refuse_on_accelerators(c10::DeviceType device) {
  TORCH_CHECK(
      device != at::kCUDA && device != at::kXPU && device != at::kMTIA && device != at::kMAIA,
      "binary_cross_entropy and BCELoss are unsafe to autocast on ", device,
      ": the gradient of a 16-bit probability can overflow. Drop the sigmoid and use "
      "binary_cross_entropy_with_logits or BCEWithLogitsLoss.");
}

}  // namespace

void apply(const CastPlan& plan, AutocastDevice device, const c10::OperatorHandle& op,
           c10::DispatchKeySet keys, dispatch::Stack& stack) {
  const auto args = dispatch::arguments(stack, plan.argument_count);
  const bool dtype_is_given = plan.dtype_argument && !args[*plan.dtype_argument].isNone();
  if (!plan.fills.empty() && !dtype_is_given) {
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(device.key);
    saturate_fills(plan, device.type, args);
  }
  if (plan.rule == Rule::kKeep) return dispatch::fall_through(op, device.key, keys, stack);
  if (plan.quirk == Quirk::kRefusedOnAccelerators) refuse_on_accelerators(device.type);
  if (plan.quirk == Quirk::kUnfusedEncoderLayer) {
    return dispatch::replace_arguments(stack, plan.argument_count, unfused_encoder_layer(args));
  }

  const c10::impl::ExcludeDispatchKeyGuard without_autocast(device.key);
  if (chooses_own_dtype(plan, args)) return op.callBoxed(stack);
  CastCall call(plan, device.type, args);
  if (at::Tensor result = call.try_directly(); result.defined()) {
    return dispatch::replace_arguments(stack, plan.argument_count, std::move(result));
  }
  call.cast_arguments();
  op.callBoxed(stack);
  const auto results = dispatch::arguments(stack, plan.result_count);
  call.settle(results);

  if (plan.quirk != Quirk::kFp32SideResults) return;
  for (c10::IValue& result : results.subspan(1)) {
    replace_tensors(result, [&](const at::Tensor& tensor, size_t /*index*/) {
      return is_castable(tensor, device.type) ? tensor.to(at::kFloat) : at::Tensor{};
    });
  }
}

}  // namespace castwise::engine
