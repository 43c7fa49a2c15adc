// fp32 softmax and norms of a large 16-bit tensor, without an fp32 copy of it: PyTorch's own kernel
// runs on a few rows at a time, widened in the cache.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include "engine/direct.h"
#include "engine/tensors.h"

namespace castwise::engine {

/// Both forms are null for any other op.
DirectOp find_softmax(std::string_view name);
DirectOp find_norm(std::string_view name);

inline bool is_large_and_narrow(const at::Tensor& input) {
  constexpr int64_t kLeastElements = 1 << 20;  // A smaller copy stays in the cache anyway.
  return is_16_bit(input.scalar_type()) && input.numel() >= kLeastElements && input.is_contiguous();
}

/// Makes a tensor of `sizes`, by calling fill(part, rows) for one range of its rows after another.
/// rows(tensor) is that range of any contiguous tensor with as many rows.
template <class Fill>
at::Tensor by_rows(c10::IntArrayRef sizes, at::ScalarType dtype, const Fill& fill) {
  constexpr int64_t kElementsPerThread = 1 << 16;
  const at::Tensor out = at::detail::empty_cpu(sizes, dtype);
  const int64_t count = out.numel() / sizes.back();
  const int64_t step =
      at::get_num_threads() * std::max<int64_t>(kElementsPerThread / sizes.back(), 1);
  for (int64_t row = 0; row < count; row += step) {
    const auto rows = [&](const at::Tensor& tensor) {
      return tensor.view({count, -1}).slice(0, row, row + step);
    };
    fill(rows(out), rows);
  }
  return out;
}

}  // namespace castwise::engine
