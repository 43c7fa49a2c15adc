// Casts of weights, shared by all threads and kept until an outermost region ends.
#pragma once

#include <ATen/core/Tensor.h>

#include "castwise/export.h"

namespace castwise::engine::weight_cache {

/// Whether casts of this tensor may be cached now: it is a weight, and nothing forbids it.
/// `named_weight` says that the op's schema calls the argument one.
bool accepts(const at::Tensor& tensor, bool named_weight);

/// An accepted weight in a 16-bit dtype, never stale. If `can_read_directly`, the result is
/// undefined unless a copy exists or is worth keeping.
at::Tensor cast(const at::Tensor& weight, at::ScalarType dtype, bool can_read_directly);

/// Drops the casts of the weight that owns this storage, and stops watching it.
void forget(const c10::Storage& storage);

void clear();

struct Usage {
  int64_t copies = 0;
  int64_t bytes = 0;
};

CASTWISE_API Usage usage();

}  // namespace castwise::engine::weight_cache
