// Products that read fp32 operands directly, rounding them on the way in, instead of casting first.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

namespace castwise::engine {

/// Returns, bit for bit, what the op gives on arguments cast to `dtype`; or an undefined tensor to
/// decline the call.
using DirectCall = at::Tensor (*)(std::span<const c10::IValue> args, at::ScalarType dtype);

struct DirectOp {
  DirectCall without_gradients = nullptr;
  DirectCall with_gradients = nullptr;
};

/// Both are null for an op that has no such form.
DirectOp find_direct_op(std::string_view name);

/// Whether the tensors are plain memory on the CPU, and nothing that watches would miss the casts.
bool can_read_directly(std::span<const c10::IValue> args, at::ScalarType dtype);

bool needs_gradients(std::span<const c10::IValue> args);

/// The bits match only while castwise's kernels serve the ops too.
void allow_direct_reads(bool allowed);

}  // namespace castwise::engine
