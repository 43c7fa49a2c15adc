// The 4-bit ops in PyTorch's dispatcher, with their autocast and autograd kernels.
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "cpu/ops/ops.h"
#include "engine/region.h"
#include "quant/linear.h"
#include "quant/quantize.h"

namespace castwise::quant {
namespace {

using dispatch::replace_arguments;
using dispatch::Stack;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor call_linear(Stack args) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("castwise::linear_4bit", "");
  op.callBoxed(args);
  return args.back().toTensor();
}

template <at::Tensor (Linear::*Method)() const>
void linear_kernel(const c10::OperatorHandle& /*op*/, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(cpu::kAboveKernels);
  const Linear linear(dispatch::arguments(*stack, kLinearArguments));
  replace_arguments(*stack, kLinearArguments, (linear.*Method)());
}

/// A given compute dtype wins. It is the output's too, as the region's is for nn.Linear.
void linear_in_region(const c10::OperatorHandle& op, Stack* stack) {
  const auto args = dispatch::arguments(*stack, kLinearArguments);
  const at::Tensor& input = args[kInput].toTensor();
  if (args[kComputeDtype].isNone() && input.scalar_type() != at::kDouble) {
    args[kComputeDtype] = engine::region_dtype(input.device().type());
  }
  if (args[kOutDtype].isNone()) args[kOutDtype] = args[kComputeDtype];
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  op.callBoxed(stack);
}

/// The input's gradient is the same op the other way round, so no dense weight is ever saved.
struct Linear4bit : torch::autograd::Function<Linear4bit> {
  static constexpr size_t kWeightTensors = 5;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& bias, const Stack* given) {
    Stack args = *given;
    if (args[kComputeDtype].isNone()) args[kComputeDtype] = input.scalar_type();
    Stack backward = args;
    variable_list parts(kWeightTensors);
    for (size_t i = 0; i < kWeightTensors; ++i) {
      if (backward[i].isTensor()) parts[i] = std::move(backward[i]).toTensor();
      backward[i] = c10::IValue();
    }
    backward[kInput] = backward[kBias] = c10::IValue();
    backward[kOutDtype] = input.scalar_type();
    backward[kTransposed] = !args[kTransposed].toBool();
    context->save_for_backward(parts);
    context->saved_data["arguments"] = c10::ivalue::Tuple::create(std::move(backward));
    if (bias) context->saved_data["bias_dtype"] = bias->scalar_type();

    const at::AutoDispatchBelowADInplaceOrView below;
    return call_linear(std::move(args));
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
    Stack args = context->saved_data["arguments"].toTupleRef().elements().vec();
    const variable_list parts = context->get_saved_variables();
    for (size_t i = 0; i < kWeightTensors; ++i) {
      if (parts[i].defined()) args[i] = parts[i];
    }
    const at::Tensor& gradient = gradients[0];
    args[kInput] = gradient;

    variable_list results(3);
    if (context->needs_input_grad(0)) results[0] = call_linear(std::move(args));
    if (context->saved_data.count("bias_dtype") != 0 && context->needs_input_grad(1)) {
      const at::ScalarType dtype = context->saved_data["bias_dtype"].toScalarType();
      results[1] = gradient.unsqueeze(0)
                       .flatten(0, -2)
                       .sum(0, false, c10::promoteTypes(dtype, gradient.scalar_type()))
                       .to(dtype);
    }
    return results;
  }
};

void linear_with_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto args = dispatch::arguments(*stack, kLinearArguments);
  const at::Tensor& input = args[kInput].toTensor();
  auto bias = args[kBias].toOptional<at::Tensor>();
  if (bias && !bias->defined()) bias.reset();
  const auto is_traced = [](const at::Tensor& tensor) {
    // Forward mode is not implemented, and autograd's function says so.
    return (c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined();
  };
  if (!is_traced(input) && !(bias && is_traced(*bias))) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  const Stack given(args.begin(), args.end());
  replace_arguments(*stack, kLinearArguments, Linear4bit::apply(input, bias, &given));
}

void dequantize_kernel(const c10::OperatorHandle& /*op*/, Stack* stack) {
  const auto args = dispatch::arguments(*stack, Weight::kArguments + 1);
  replace_arguments(*stack, args.size(), dequantize(Weight(args), args.back().toScalarType()));
}

/// For a weight from a file, whose values may be as wrong as its sizes.
void check_kernel(const c10::OperatorHandle& /*op*/, Stack* stack) {
  const auto args = dispatch::arguments(*stack, Weight::kArguments);
  const Weight weight(args);
  TORCH_CHECK_VALUE(weight.packed.is_meta() || weight.scales().isfinite().all().item<bool>(),
                    "the scales hold inf or NaN");
  stack->resize(stack->size() - args.size());
}

at::Tensor quant_map(std::string_view quant_type) {
  const auto values = codebook_for(quant_type, format::kSmallestBlock).values();
  return at::tensor(c10::ArrayRef<float>(values.data(), values.size()));
}

template <auto Kernel>
torch::CppFunction boxed(c10::DispatchKey key) {
  return torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<Kernel>());
}

}  // namespace

TORCH_LIBRARY(castwise, library) {
  using Key = c10::DispatchKey;
  constexpr Key kAnyDevice = Key::CompositeExplicitAutograd;
  const auto no_gradient = [] {
    return torch::dispatch(Key::Autograd, torch::CppFunction::makeFallthrough());
  };

  library.def("quant_map(str quant_type) -> Tensor", quant_map);

  library.def(
      "quantize_4bit(Tensor weight, int blocksize, str quant_type, bool nested, "
      "ScalarType storage) -> Tensor[]");
  library.impl("quantize_4bit", torch::dispatch(kAnyDevice, quantize));
  library.impl("quantize_4bit", torch::dispatch(Key::Meta, empty_parts));
  library.impl("quantize_4bit", no_gradient());

  library.def("check_4bit(" CASTWISE_WEIGHT_ARGUMENTS ") -> ()");
  library.impl("check_4bit", boxed<check_kernel>(kAnyDevice));

  library.def("dequantize_4bit(" CASTWISE_WEIGHT_ARGUMENTS ", ScalarType dtype) -> Tensor");
  library.impl("dequantize_4bit", boxed<dequantize_kernel>(kAnyDevice));
  library.impl("dequantize_4bit", boxed<dequantize_kernel>(Key::Meta));
  library.impl("dequantize_4bit", no_gradient());

  library.def("linear_4bit(" CASTWISE_WEIGHT_ARGUMENTS
              ", Tensor input, Tensor? bias=None, ScalarType? compute_dtype=None, "
              "ScalarType? out_dtype=None, bool transposed=False) -> Tensor");
  library.impl("linear_4bit", boxed<linear_kernel<&Linear::in_aten_ops>>(kAnyDevice));
  library.impl("linear_4bit", boxed<linear_kernel<&Linear::on_cpu>>(Key::CPU));
  library.impl("linear_4bit", boxed<linear_kernel<&Linear::empty_result>>(Key::Meta));
  library.impl("linear_4bit", boxed<linear_with_gradients>(Key::Autograd));
  for (const engine::AutocastDevice device : engine::autocast_devices()) {
    library.impl("linear_4bit", boxed<linear_in_region>(device.key));
  }
}

}  // namespace castwise::quant
