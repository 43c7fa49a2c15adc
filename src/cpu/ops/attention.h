#pragma once

#include "cpu/ops/ops.h"

namespace castwise::cpu {

/// For aten::_scaled_dot_product_flash_attention_for_cpu, and its backward.
Results flash_attention(const Call& call);
Results flash_attention_backward(const Call& call);

}  // namespace castwise::cpu
