#include "quant/linear.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros.h>

#include "cpu/matmul.h"
#include "cpu/ops/products.h"
#include "cpu/runtime.h"
#include "dispatch/storage.h"

namespace castwise::quant {
namespace {

bool has_cpu_kernel(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

/// What ATen ops decode at once: it fits a CPU's cache, or keeps a GPU busy.
int64_t part_size(const Weight& weight) { return weight.packed.is_cpu() ? 1 << 18 : 1 << 24; }

at::Tensor as_rows(const at::Tensor& tensor) {
  return tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor.flatten(0, -2);
}

}  // namespace

Linear::Linear(std::span<const c10::IValue> args)
    : weight_(args),
      input_(args[kInput].toTensor()),
      bias_(args[kBias].toOptional<at::Tensor>().value_or(at::Tensor{})),
      compute_dtype_(
          args[kComputeDtype].toOptional<at::ScalarType>().value_or(input_.scalar_type())),
      out_dtype_(args[kOutDtype].toOptional<at::ScalarType>().value_or(input_.scalar_type())),
      transposed_(args[kTransposed].toBool()) {
  for (const auto& [name, dtype] : {std::pair("input", input_.scalar_type()),
                                    {"compute dtype", compute_dtype_},
                                    {"output", out_dtype_}}) {
    TORCH_CHECK_VALUE(has_cpu_kernel(dtype) || dtype == at::kDouble, "castwise.Linear4bit: the ",
                      name, " is ", dtype, "; it must be a float of 16 bits or more");
  }
  TORCH_CHECK_VALUE(input_.dim() > 0 && input_.sym_size(-1) == depth(),
                    "castwise.Linear4bit: the input has shape ", input_.sym_sizes(),
                    "; its last size must be ", depth());
  TORCH_CHECK_VALUE(!bias_.defined() || (bias_.dim() == 1 && bias_.sym_size(0) == width()),
                    "castwise.Linear4bit: the bias has shape ", bias_.sym_sizes(), "; it must be [",
                    width(), "]");
  for (const auto& [name, tensor] : {std::pair("input", &input_), {"bias", &bias_}}) {
    TORCH_CHECK_VALUE(!tensor->defined() || tensor->device() == weight_.packed.device(),
                      "castwise.Linear4bit: the ", name, " is on ", tensor->device(),
                      ", but the weight is on ", weight_.packed.device());
  }
}

at::Tensor Linear::empty_result() const {
  c10::SymDimVector sizes(input_.sym_sizes());
  sizes.back() = width();
  return at::empty_symint(sizes, input_.options().dtype(out_dtype_));
}

at::Tensor Linear::on_cpu() const {
  if (!has_cpu_kernel(compute_dtype_) || input_.numel() == 0 || width() == 0) return in_aten_ops();
  dispatch::check_has_its_data("castwise.Linear4bit", "the input", input_);
  dispatch::check_has_its_data("castwise.Linear4bit", "the bias", bias_);
  // The kernel rounds fp32 as it reads and writes it, so that needs no cast.
  const auto stored = [&](at::ScalarType dtype) {
    return dtype == at::kFloat ? dtype : compute_dtype_;
  };
  const auto readable = [&](const at::Tensor& tensor) {
    const at::ScalarType dtype = stored(tensor.scalar_type());
    return dtype == tensor.scalar_type() ? tensor : tensor.to(dtype);
  };
  const at::Tensor input = readable(input_.is_contiguous() ? input_ : as_rows(input_));
  const at::Tensor bias = bias_.defined() ? readable(bias_) : bias_;
  c10::DimVector sizes(input_.sizes());
  sizes.back() = width();
  const at::Tensor out = at::detail::empty_cpu(sizes, stored(out_dtype_));

  format::Coded coded = weight_.coded();
  cpu::Matrix weight{&coded, cpu::Element::kFourBit, weight_.cols, 1};
  cpu::Matrix rows = cpu::input_matrix(input);
  // Zero is one of the 16 codes, so every 4-bit weight is full of zeros that mask nothing.
  weight.zeros_are_mask = rows.zeros_are_mask = false;
  if (input.is_contiguous()) rows.row_stride = depth();
  cpu::matmul({.precision = cpu::element_of(compute_dtype_),
               .m = input.numel() / depth(),
               .n = width(),
               .k = depth(),
               .a = rows,
               .b = transposed_ ? weight : weight.transposed(),
               .addend = bias.defined() ? cpu::input_matrix(bias) : cpu::Matrix{},
               .out = {out.mutable_data_ptr(), cpu::element_of(out.scalar_type()), width(), 1},
               .beta = bias.defined() ? 1.0F : 0.0F});
  return out.scalar_type() == out_dtype_ ? out : out.to(out_dtype_);
}

at::Tensor Linear::in_aten_ops() const {
  const at::Tensor result = empty_result();
  const at::Tensor out = as_rows(result);
  const at::Tensor input = as_rows(input_).to(compute_dtype_);
  const at::Tensor bias = bias_.defined() ? bias_.to(compute_dtype_) : bias_;
  const at::Tensor scales = weight_.scales();
  if (!transposed_) {
    weight_.for_parts(part_size(weight_), [&](int64_t first, int64_t count) {
      out.narrow(1, first, count)
          .copy_(at::linear(input, weight_.decode_rows(scales, first, count, compute_dtype_),
                            bias.defined() ? bias.narrow(0, first, count) : bias));
    });
    return result;
  }
  const at::ScalarType wide = c10::promoteTypes(compute_dtype_, at::kFloat);
  const at::Tensor sums = at::zeros(out.sizes(), out.options().dtype(wide));
  weight_.for_parts(part_size(weight_), [&](int64_t first, int64_t count) {
    sums.add_(input.narrow(1, first, count)
                  .mm(weight_.decode_rows(scales, first, count, compute_dtype_)));
  });
  out.copy_((bias.defined() ? sums.add_(bias) : sums).to(compute_dtype_));
  return result;
}

at::Tensor dequantize(const Weight& weight, at::ScalarType dtype) {
  TORCH_CHECK_VALUE(c10::isFloatingType(dtype), "castwise.Linear4bit: cannot dequantise to ",
                    dtype);
  const at::Tensor out =
      at::empty({weight.rows, weight.cols}, weight.packed.options().dtype(dtype));
  if (out.is_meta()) return out;
  if (!out.is_cpu() || !has_cpu_kernel(dtype)) {
    const at::Tensor scales = weight.scales();
    weight.for_parts(part_size(weight), [&](int64_t first, int64_t count) {
      out.narrow(0, first, count).copy_(weight.decode_rows(scales, first, count, dtype));
    });
    return out;
  }
  const format::Coded coded = weight.coded();
  const auto decode_as = [&]<class Scalar>(Scalar* target) {
    constexpr int64_t kPart = 4096;
    cpu::parallel(cpu::ceil_div(out.numel(), kPart), 16 * kPart, [&](int64_t begin, int64_t end) {
      std::array<float, kPart> wide;
      for (int64_t first = begin * kPart; first < end * kPart; first += kPart) {
        const int64_t count = std::min(kPart, out.numel() - first);
        cpu::best_kernels().decode(coded, first, count, wide.data());
        std::copy_n(wide.begin(), count, target + first);
      }
    });
  };
  if (dtype == at::kFloat) decode_as(out.mutable_data_ptr<float>());
  if (dtype == at::kHalf) decode_as(out.mutable_data_ptr<at::Half>());
  if (dtype == at::kBFloat16) decode_as(out.mutable_data_ptr<at::BFloat16>());
  return out;
}

}  // namespace castwise::quant
