#pragma once

#include <c10/core/Device.h>

namespace castwise::engine {

/// The bytes that this process could still allocate on a device, or 0 if that is unknown.
int64_t free_memory(c10::Device device);

}  // namespace castwise::engine
