#pragma once

#include <c10/core/Device.h>

#include <filesystem>

namespace castwise::engine {

/// The bytes that this process could still allocate on a device, or 0 if that is unknown. It may
/// take the GIL.
int64_t free_memory(c10::Device device);

/// The least that the machine, the process's limits and its control groups leave. It reads /proc
/// and /sys under `root`.
int64_t free_host_memory(const std::filesystem::path& root = "/");

}  // namespace castwise::engine
