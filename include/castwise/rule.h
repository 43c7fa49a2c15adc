#pragma once

#include <cstdint>
#include <string_view>

#include "castwise/export.h"

namespace castwise {

/// What an op's floating-point arguments become inside an autocast region.
enum class Rule : uint8_t {
  kLower,   ///< The region's dtype.
  kFp32,    ///< float32.
  kWidest,  ///< The widest among them; fp16 with bf16 gives float32.
  kFollow,  ///< The dtype of the tensor written to, else of the first one.
  kKeep,    ///< What they are.
};

/// "lower", "fp32", "widest", "follow" or "keep".
CASTWISE_API std::string_view to_string(Rule rule);

}  // namespace castwise
