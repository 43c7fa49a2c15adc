#include "cpu/ops/depthwise.h"

#include <ATen/EmptyTensor.h>

#include "cpu/kernels.h"

namespace castwise::cpu {
namespace {

const uint16_t* halves(const at::Tensor& tensor) {
  return static_cast<const uint16_t*>(tensor.const_data_ptr());
}

Depthwise job_for(const Geometry& geometry, const at::Tensor& input) {
  const auto axis = [&](int64_t dim) {
    return dim < 0 ? Axis{} : Axis{geometry.input_sizes[dim + 2],  geometry.out_sizes()[dim + 2],
                                   geometry.weight_sizes[dim + 2], geometry.stride[dim],
                                   geometry.padding[dim],          geometry.dilation[dim]};
  };
  return {element_of(input.scalar_type()), input.size(0),           input.size(1),
          axis(geometry.dims - 2),         axis(geometry.dims - 1), halves(input)};
}

void run(const Depthwise& job) {
  const int64_t outputs = job.images * job.y.out_size * job.x.out_size;
  parallel(job.channels, outputs * (job.y.taps * job.x.taps + 16), [&](int64_t begin, int64_t end) {
    Depthwise part = job;
    part.first_channel = begin;
    part.end_channel = end;
    best_kernels().depthwise(part);
  });
}

at::Tensor convolve(Depthwise job, c10::IntArrayRef sizes, const at::Tensor& weight) {
  const at::Tensor wide = weight.to(at::kFloat).contiguous();
  const at::Tensor out = at::detail::empty_cpu(sizes, weight.scalar_type());
  job.weight = wide.mutable_data_ptr<float>();
  job.out = static_cast<uint16_t*>(out.mutable_data_ptr());
  run(job);
  return out;
}

}  // namespace

bool is_our_depthwise(const Geometry& geometry, int64_t groups) {
  if (geometry.dims > 2) return false;
  for (int64_t d = 0; d < geometry.dims; ++d) {
    // With more padding, the input's gradient would have to crop.
    if (geometry.padding[d] > geometry.dilation[d] * (geometry.weight_sizes[d + 2] - 1))
      return false;
  }
  return groups > 1 && geometry.weight_sizes[0] == groups && geometry.weight_sizes[1] == 1 &&
         geometry.stride.back() <= 2;
}

at::Tensor depthwise_forward(const Geometry& geometry, const at::Tensor& input,
                             const at::Tensor& weight, const at::Tensor& bias) {
  const at::Tensor planes = input.contiguous();
  const at::Tensor wide_bias = bias.defined() ? bias.to(at::kFloat).contiguous() : bias;
  Depthwise job = job_for(geometry, planes);
  if (bias.defined()) job.bias = wide_bias.const_data_ptr<float>();
  return convolve(job, geometry.out_sizes(), weight);
}

at::Tensor depthwise_input_gradient(const Geometry& geometry, const at::Tensor& gradient,
                                    const at::Tensor& weight) {
  Depthwise job = job_for(geometry, gradient);
  for (Axis* axis : {&job.y, &job.x}) {
    std::swap(axis->size, axis->out_size);
    std::swap(axis->stride, axis->spread);
    axis->padding = axis->dilation * (axis->taps - 1) - axis->padding;
  }
  return convolve(job, geometry.input_sizes, weight.flatten(1).flip(1));
}

at::Tensor depthwise_weight_gradient(const Geometry& geometry, const at::Tensor& gradient,
                                     const at::Tensor& input) {
  const at::Tensor planes = input.contiguous();
  const at::Tensor sums = at::detail::empty_cpu(geometry.weight_sizes, at::kFloat);
  Depthwise job = job_for(geometry, planes);
  job.weight = sums.mutable_data_ptr<float>();
  job.gradient = halves(gradient);
  run(job);
  return sums.to(gradient.scalar_type());
}

}  // namespace castwise::cpu
