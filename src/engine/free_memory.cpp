#include "engine/free_memory.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>

namespace castwise::engine {
namespace {

/// The number that follows the word `label` in a file, or that opens the file if there is no label.
std::optional<int64_t> read_number(const std::string& path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// A container is killed at its own limit, however much the machine has left.
std::optional<int64_t> left_in_cgroup(const std::string& folder, const std::string& limit_file,
                                      const std::string& anonymous_label) {
  const std::optional<int64_t> limit = read_number(folder + limit_file);
  if (!limit) return std::nullopt;
  return *limit - read_number(folder + "memory.stat", anonymous_label).value_or(0);
}

int64_t free_host_memory() {
  const int64_t machine = read_number("/proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  return std::min({machine,
                   left_in_cgroup("/sys/fs/cgroup/", "memory.max", "anon").value_or(machine),
                   left_in_cgroup("/sys/fs/cgroup/memory/", "memory.limit_in_bytes", "total_rss")
                       .value_or(machine)});
}

}  // namespace

int64_t free_memory(c10::Device device) {
  if (device.is_cpu()) return free_host_memory();
  try {
    const auto [free, total] =
        c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index());
    return static_cast<int64_t>(free);
  } catch (const c10::Error&) {
    return 0;  // Not every allocator can tell.
  }
}

}  // namespace castwise::engine
