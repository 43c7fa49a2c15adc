// The search behind `tune`.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "castwise/export.h"

namespace castwise::probe {

using Subset = std::vector<size_t>;

/// Finds a subset of 0 to `count` - 1 that is enough, and from which no member can be dropped. The
/// earlier an item, the likelier it is needed. Empty if not even all of them are enough.
/// Each subset is tried once, and k needed items among the first n take about k log(n / k) trials.
CASTWISE_API std::optional<Subset> minimal_subset(
    size_t count, const std::function<bool(const Subset&)>& is_enough);

}  // namespace castwise::probe
