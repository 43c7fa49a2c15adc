#pragma once

#include <ATen/core/ivalue.h>

#include <span>

namespace castwise::engine {

/// aten::_transformer_encoder_layer_fwd as separate ops, to be run with autocast on. An encoder
/// layer then has the same dtypes in eval mode, where it calls the fused op, as in training.
at::Tensor unfused_encoder_layer(std::span<const c10::IValue> args);

}  // namespace castwise::engine
