#pragma once

#include "cpu/ops/ops.h"

namespace castwise::cpu {

/// For aten::_scaled_dot_product_flash_attention_for_cpu.
Results flash_attention(const Call& call);

}  // namespace castwise::cpu
