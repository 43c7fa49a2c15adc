// One cast of a weight, and how to tell whether it still holds.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

namespace castwise::engine {

/// Which run of a storage's elements a weight is, and what it is cast to. Views are weights too. A
/// copy has its elements in the same order, so a weight and its transpose share one.
struct CastKey {
  CastKey(const at::Tensor& weight, at::ScalarType target);
  bool operator==(const CastKey&) const = default;

  at::ScalarType from;
  at::ScalarType to;
  int64_t offset;
  int64_t elements;
  /// A copy is ready only for work that is queued behind its cast.
  c10::Stream stream;
};

/// Zero for an inference tensor, which has no counter.
int64_t version_of(const at::Tensor& weight);

/// A new tensor over the cached data, with an autograd node of its own, so that the gradients of a
/// weight's uses add up in the weight's dtype. It runs no op, so dispatch modes see nothing.
at::Tensor use_of(const at::Tensor& weight, const c10::Storage& copy, at::ScalarType dtype);

/// `weight.to(dtype)`, for a dense weight.
at::Tensor new_copy(const at::Tensor& weight, at::ScalarType dtype);

/// Compares up to `count` evenly spread elements of a CPU weight with its copy.
bool elements_match(const at::Tensor& weight, const c10::Storage& copy, at::ScalarType dtype,
                    int64_t count);

}  // namespace castwise::engine
