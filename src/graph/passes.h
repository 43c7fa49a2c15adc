#pragma once

#include "graph/graph.h"

namespace castwise::graph {

/// Drops casts to the same dtype, repeated casts, exact round trips, and casts that nothing reads.
void drop_casts(Graph& graph);

/// Moves narrowing casts up through data movement, wherever that adds neither casts nor bytes.
/// It expects that `drop_casts` has run, and leaves more for it.
void hoist_casts(Graph& graph);

/// Narrows weights and widened values, with the data movement on them, where every use narrows the
/// result. The casts are left in place, as copies for `drop_casts`.
void narrow_sources(Graph& graph);

}  // namespace castwise::graph
