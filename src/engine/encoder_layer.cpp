#include "engine/encoder_layer.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_native_multi_head_attention.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>

namespace castwise::engine {
namespace {

/// Positions in the op's schema. Each weight is followed by its bias.
enum Argument : uint8_t {
  kSource = 0,
  kWidth = 1,
  kHeads = 2,
  kQkv = 3,
  kProjection = 5,
  kUseGelu = 7,
  kNormFirst = 8,
  kEpsilon = 9,
  kNorm1 = 10,
  kNorm2 = 12,
  kLinear1 = 14,
  kLinear2 = 16,
  kMask = 18,
  kMaskType = 19,
};

/// Nested tensors do not promote by themselves.
at::Tensor add(const at::Tensor& a, const at::Tensor& b) {
  const at::ScalarType dtype = at::promoteTypes(a.scalar_type(), b.scalar_type());
  return a.to(dtype).add(b.to(dtype));
}

}  // namespace

at::Tensor unfused_encoder_layer(std::span<const c10::IValue> args) {
  const auto tensor = [&](size_t index) { return args[index].toTensor(); };
  const int64_t width = args[kWidth].toInt();
  const auto norm = [&](const at::Tensor& x, size_t weight) {
    return at::layer_norm(x, {width}, tensor(weight), tensor(weight + 1),
                          args[kEpsilon].toDouble());
  };
  const auto attend = [&](const at::Tensor& x) {
    return std::get<0>(at::_native_multi_head_attention(
        x, x, x, width, args[kHeads].toInt(), tensor(kQkv), tensor(kQkv + 1), tensor(kProjection),
        tensor(kProjection + 1), args[kMask].toOptional<at::Tensor>(), /*need_weights=*/false,
        /*average_attn_weights=*/true, args[kMaskType].toOptional<int64_t>()));
  };
  const auto feed_forward = [&](const at::Tensor& x) {
    const at::Tensor hidden = at::linear(x, tensor(kLinear1), tensor(kLinear1 + 1));
    return at::linear(args[kUseGelu].toBool() ? at::gelu(hidden) : hidden.relu(), tensor(kLinear2),
                      tensor(kLinear2 + 1));
  };

  at::Tensor x = tensor(kSource);
  if (x.sym_numel() == 0) return x.clone();
  if (args[kNormFirst].toBool()) {
    x = add(x, attend(norm(x, kNorm1)));
    return add(x, feed_forward(norm(x, kNorm2)));
  }
  x = norm(add(x, attend(x)), kNorm1);
  return norm(add(x, feed_forward(x)), kNorm2);
}

}  // namespace castwise::engine
