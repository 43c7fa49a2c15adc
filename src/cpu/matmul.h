// The entry to the 16-bit matmul. It picks a route by shape and strides alone, so results repeat.
#pragma once

#include "cpu/kernels.h"

namespace castwise::cpu {

/// Products of one shape, whose matrices lie these many elements apart.
struct Batch {
  int64_t count = 1;
  int64_t a_stride = 0;
  int64_t b_stride = 0;
  int64_t addend_stride = 0;
  int64_t out_stride = 0;
};

void matmul(const Product& product, const Batch& batch = {},
            const Kernels& kernels = best_kernels());

}  // namespace castwise::cpu
