#include <algorithm>
#include <stdexcept>
#include <string>

#include "graph/analysis.h"
#include "graph/passes.h"

namespace castwise::graph {
namespace {

bool is_well_formed(const Node& node, Id id) {
  const auto count = static_cast<int32_t>(node.inputs.size());
  const auto all_below = [](const std::vector<int32_t>& values, int32_t limit) {
    return std::ranges::all_of(values, [&](int32_t value) { return value >= 0 && value < limit; });
  };
  return all_below(node.inputs, id) && all_below(node.aliased, count) &&
         all_below(node.written, count) && node.moved >= 0 && node.moved <= count &&
         (node.moved > 0) == node.moves_data() && (node.kind != Kind::kCast || count == 1);
}

}  // namespace

Graph optimize(Graph graph) {
  for (Id id = 0; id < size_of(graph); ++id) {
    if (!is_well_formed(graph[id], id)) {
      throw std::invalid_argument("castwise: graph node " + std::to_string(id) + " is malformed");
    }
    graph[id].origin = id;
  }
  drop_casts(graph);
  for (const auto pass : {narrow_sources, hoist_casts, narrow_sources}) {
    pass(graph);
    drop_casts(graph);
  }
  return graph;
}

}  // namespace castwise::graph
