// The memory for optional copies of weights: those that PyTorch's own cache would not keep.
#pragma once

#include <c10/core/Device.h>

#include <memory>

namespace castwise::engine::copy_budget {

/// Its bytes go back to the budget when it is destroyed.
using Reservation = std::shared_ptr<const void>;

/// Null if the budget is spent. It may take the GIL.
Reservation reserve(c10::Device device, int64_t bytes);

/// Grants nothing more on this device, until `renew`.
void close(c10::Device device);

/// The next request measures the free memory again.
void renew();

}  // namespace castwise::engine::copy_budget
