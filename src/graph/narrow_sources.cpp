#include <algorithm>
#include <optional>
#include <span>

#include "graph/analysis.h"
#include "graph/passes.h"

namespace castwise::graph {

void narrow_sources(Graph& graph) {
  // A group is sources and the data movement on nothing but them. It narrows whole or not at all.
  Aliases aliases(graph);
  DisjointSets groups(size_of(graph));
  std::vector<bool> grouped(graph.size());
  const auto is_widening = [&](const Node& node) {
    return node.kind == Kind::kCast && is_wider(node.dtype, graph[node.inputs[0]].dtype);
  };
  for (Id id = 0; id < size_of(graph); ++id) {
    const Node& node = graph[id];
    const auto moved = std::span(node.inputs).first(node.moved);
    const bool moves_only_members =
        node.moves_data() && std::ranges::all_of(moved, [&](Id input) { return grouped[input]; });
    grouped[id] = (node.kind == Kind::kWeight || is_widening(node) || moves_only_members) &&
                  !aliases.of(id).is_written();
    if (!grouped[id]) continue;
    for (const Id input : moved) groups.merge(input, id);
  }

  std::vector<std::optional<Dtype>> dtypes(graph.size());
  const auto require = [&](Id member, Dtype dtype) {
    std::optional<Dtype>& agreed = dtypes[groups.find(member)];
    const bool fits = agreed.value_or(dtype) == dtype && is_wider(graph[member].dtype, dtype);
    agreed = fits ? dtype : Dtype::kOther;
  };
  for (Id id = 0; id < size_of(graph); ++id) {
    const Node& node = graph[id];
    if (grouped[id] && is_widening(node)) require(id, graph[node.inputs[0]].dtype);
    for (const Id input : std::span(node.inputs).subspan(grouped[id] ? node.moved : 0)) {
      if (grouped[input]) require(input, node.kind == Kind::kCast ? node.dtype : Dtype::kOther);
    }
  }
  for (Id id = 0; id < size_of(graph); ++id) {
    const Dtype dtype = dtypes[groups.find(id)].value_or(Dtype::kOther);
    if (grouped[id] && is_wider(graph[id].dtype, dtype)) graph[id].dtype = dtype;
  }
}

}  // namespace castwise::graph
