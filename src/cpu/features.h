// What this CPU can do, and what the environment lets PyTorch's libraries use of it.
#pragma once

#include "cpu/product.h"

namespace castwise::cpu {

/// The instructions that oneDNN has for a 16-bit type.
enum class Native : uint8_t {
  kNone,
  /// AVX512-BF16. Our matmul is as fast, but oneDNN's convolutions beat widening.
  kDotProducts,
  /// AMX or Arm's BF16, which beat all of our kernels but the one for a few rows.
  kMatrixUnits,
};

Native native_support(Element precision);

bool has_avx_vnni();

}  // namespace castwise::cpu
