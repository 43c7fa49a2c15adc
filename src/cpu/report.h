// What the CPU kernels can tell about themselves.
#pragma once

#include <cstdint>
#include <string>

#include "castwise/export.h"

namespace castwise::cpu {

/// The instruction set in use, and the dtypes that are left to oneDNN.
CASTWISE_API std::string describe_path();

/// Multiply-adds since the process began.
struct Int16Work {
  int64_t tried;
  int64_t in_fp32;
};

CASTWISE_API Int16Work int16_work();

}  // namespace castwise::cpu
