#pragma once

#include "cpu/ops/ops.h"

namespace castwise::cpu {

/// GELU by looking up PyTorch's own result for each of the 65,536 inputs, which is several times
/// faster than its erf.
Results gelu(const Call& call);

}  // namespace castwise::cpu
