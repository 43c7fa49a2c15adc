// fp32 softmax and norms of a large 16-bit tensor, without an fp32 copy of it: PyTorch's own kernel
// runs on a few rows at a time, widened in the cache.
#pragma once

#include "engine/direct.h"

namespace castwise::engine {

/// Both forms are null for any other op.
DirectOp find_row_op(std::string_view name);

}  // namespace castwise::engine
