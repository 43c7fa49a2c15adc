// The 16-bit ops that castwise takes over on the CPU key, and so in backward passes too.
#pragma once

#include <vector>

#include "cpu/features.h"
#include "dispatch/registration.h"

namespace castwise::cpu {

/// What a kernel excludes while it calls other ops.
constexpr c10::DispatchKeySet kAboveKernels =
    c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView;

/// PyTorch's kernels come back when the registrations are destroyed.
std::vector<dispatch::Registration> register_kernels();

inline Element element_of(at::ScalarType dtype) {
  if (dtype == at::kFloat) return Element::kFp32;
  return dtype == at::kHalf ? Element::kFp16 : Element::kBf16;
}

/// What oneDNN has for a 16-bit dtype, if PyTorch may use it.
Native onednn_support(at::ScalarType dtype);

/// Whether this thread is running a backward pass.
bool is_in_backward();

/// One call of an op whose first argument is a tensor of 16-bit type.
struct Call {
  std::span<const c10::IValue> args;
  at::ScalarType dtype;
};

using Results = c10::SmallVector<at::Tensor, 3>;

/// Returns no results to decline a call. It declines every bad one, so that PyTorch's kernel raises
/// its own error.
using Attempt = Results (*)(const Call&);

}  // namespace castwise::cpu
