// castwise::Linear4bit, a thin face on the ops.
#include <ATen/ops/empty.h>
#include <torch/serialize/archive.h>

#include <cmath>

#include "castwise/linear4bit.h"
#include "dispatch/registration.h"
#include "quant/quantize.h"
#include "quant/weight.h"

namespace castwise {
namespace {

using dispatch::Stack;

constexpr std::array kPartNames{"weight", "absmax", "nested_absmax", "nested_quant_map",
                                "nested_offset"};

size_t part_count(const Linear4bitOptions& options) {
  return options.compress_statistics() ? kPartNames.size() : 2;
}

Stack call(const char* name, const Linear4bitOptions& options, const std::vector<at::Tensor>& parts,
           std::initializer_list<c10::IValue> rest) {
  Stack stack(kPartNames.size());
  std::copy_n(parts.begin(), part_count(options), stack.begin());
  torch::jit::push(stack, std::vector{options.out_features(), options.in_features()},
                   options.blocksize(), options.quant_type());
  stack.insert(stack.end(), rest);
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack;
}

/// Runs `body`, and names the layer in what it throws about bad values.
template <class Body>
void with_context(const char* context, const Body& body) {
  try {
    body();
  } catch (const c10::ValueError& error) {
    TORCH_CHECK_VALUE(false, "castwise::Linear4bit", context, ": ", error.msg());
  }
}

}  // namespace

Linear4bitImpl::Linear4bitImpl(Linear4bitOptions given) : options(std::move(given)) {
  Linear4bitImpl::reset();
}

void Linear4bitImpl::reset() {
  const double bound =
      1 / std::sqrt(std::max<double>(1, static_cast<double>(options.in_features())));
  const auto uniform = [&](c10::IntArrayRef sizes) {
    return at::empty(sizes, at::kFloat).uniform_(-bound, bound);
  };
  parts_.clear();
  for (const char* name : kPartNames) parts_.push_back(register_buffer(name, at::empty({0})));
  quantize(uniform({options.out_features(), options.in_features()}));
  bias = register_parameter(
      "bias", options.bias() ? uniform({options.out_features()}) : at::Tensor{}, options.bias());
}

void Linear4bitImpl::adopt(const std::vector<at::Tensor>& parts) {
  for (size_t i = 0; i < parts_.size(); ++i) {
    parts_[i].set_data(i < parts.size() ? parts[i] : parts[0].new_empty({0}));
  }
}

void Linear4bitImpl::quantize(const at::Tensor& dense) {
  with_context("", [&] {
    const std::array shape{options.out_features(), options.in_features()};
    TORCH_CHECK_VALUE(dense.sizes() == c10::IntArrayRef(shape), "the weight has shape ",
                      dense.sizes(), "; it must be ", c10::IntArrayRef(shape));
    adopt(quant::quantize(dense.to(parts_[0].device()), options.blocksize(), options.quant_type(),
                          options.compress_statistics(), options.quant_storage()));
  });
}

at::Tensor Linear4bitImpl::forward(const at::Tensor& input) {
  const c10::IValue added = bias.defined() ? c10::IValue(bias) : c10::IValue();
  return call("castwise::linear_4bit", options, parts_,
              {input, added, options.compute_dtype(), c10::IValue(), false})
      .back()
      .toTensor();
}

at::Tensor Linear4bitImpl::dequantize(at::ScalarType dtype) const {
  return call("castwise::dequantize_4bit", options, parts_, {dtype}).back().toTensor();
}

void Linear4bitImpl::to(at::Device device, at::ScalarType dtype, bool non_blocking) {
  to(device, non_blocking);
  to(dtype, non_blocking);
}

void Linear4bitImpl::to(at::ScalarType dtype, bool non_blocking) {
  if (bias.defined()) bias.set_data(bias.to(dtype, non_blocking));
}

void Linear4bitImpl::save(torch::serialize::OutputArchive& archive) const {
  Module::save(archive);
  archive.write("shape", c10::IValue(std::vector{options.out_features(), options.in_features()}));
  archive.write("blocksize", c10::IValue(options.blocksize()));
  archive.write("quant_type", c10::IValue(options.quant_type()));
}

void Linear4bitImpl::load(torch::serialize::InputArchive& archive) {
  with_context("::load", [&] {
    const auto read = [&](const char* name) {
      c10::IValue value;
      TORCH_CHECK_VALUE(archive.try_read(name, value), "the archive has no \"", name, '"');
      return value;
    };
    const std::vector shape{options.out_features(), options.in_features()};
    TORCH_CHECK_VALUE(read("shape").toIntVector() == shape, "the archive's weight has shape ",
                      read("shape"), "; the layer's is ", c10::IntArrayRef(shape));
    std::vector<at::Tensor> parts;
    parts.reserve(kPartNames.size());
    for (const char* name : kPartNames)
      parts.push_back(read(name).toTensor().to(parts_[0].device()));
    Linear4bitOptions saved = options;
    saved.blocksize(read("blocksize").toInt())
        .quant_type(read("quant_type").toStringRef())
        .compress_statistics(parts[1].scalar_type() == at::kByte)
        .quant_storage(parts[0].scalar_type());
    call("castwise::check_4bit", saved, parts, {});
    if (bias.defined()) {
      const at::Tensor values = read("bias").toTensor();
      TORCH_CHECK_VALUE(values.defined() && values.sizes() == bias.sizes(),
                        "the archive has no bias of shape ", bias.sizes());
      bias.detach().copy_(values.detach());
    }
    options = std::move(saved);
    adopt(parts);
  });
}

void Linear4bitImpl::pretty_print(std::ostream& stream) const {
  stream << "castwise::Linear4bit(in_features=" << options.in_features()
         << ", out_features=" << options.out_features()
         << ", bias=" << (options.bias() ? "true" : "false")
         << ", quant_type=" << options.quant_type() << ")";
}

}  // namespace castwise
