#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>

#include "castwise/export.h"

namespace castwise {

/// An autocast region on this thread, for the guard's lifetime. Regions nest.
///
/// The first enabled guard of the process calls `install()`. If other threads may be running ops
/// at that time, call `install()` before starting them.
class CASTWISE_API Autocast {
 public:
  /// `dtype` is kBFloat16 or kHalf; by default the enclosing region's, or else the device's.
  /// Throws c10::ValueError for another dtype, or a device that has no autocast.
  explicit Autocast(c10::DeviceType device, std::optional<c10::ScalarType> dtype = std::nullopt,
                    bool enabled = true, std::optional<bool> cache_enabled = std::nullopt);

  /// A region in which autocast is off.
  [[nodiscard]] static Autocast disabled(c10::DeviceType device) {
    return Autocast(device, std::nullopt, false);
  }

  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  struct State {
    c10::ScalarType dtype;
    bool enabled;
    bool cache_enabled;
  };

  void set(State state) const;

  c10::DeviceType device_;
  State outer_{};
};

}  // namespace castwise
