#include "graph/analysis.h"

#include <algorithm>
#include <numeric>

namespace castwise::graph {

DisjointSets::DisjointSets(Id count) : parents_(count) {
  std::iota(parents_.begin(), parents_.end(), 0);
}

Id DisjointSets::find(Id id) {
  while (parents_[id] != id) id = parents_[id] = parents_[parents_[id]];
  return id;
}

Aliases::Aliases(const Graph& graph) : sets_(size_of(graph)), memories_(graph.size()) {
  for (Id id = 0; id < size_of(graph); ++id) {
    const Node& node = graph[id];
    memories_[id].is_external = node.kind == Kind::kInput || node.kind == Kind::kWeight;
    for (const int32_t at : node.aliased) share(id, node.inputs[at]);
    for (const int32_t at : node.written) memories_[name_of(node.inputs[at])].last_write = id;
    if (node.kind != Kind::kOutput) continue;
    for (const Id input : node.inputs) memories_[name_of(input)].is_returned = true;
  }
}

bool Aliases::may_share(Id copy, Id source, Id time) {
  const Memory& own = of(copy);
  const Memory& other = of(source);
  // The caller may write to what it gets back, and to its inputs while it holds a result.
  return !own.is_written() && other.last_write < time &&
         !(own.is_returned && (other.is_external || other.is_returned));
}

void Aliases::share(Id copy, Id source) {
  const Memory own = of(copy);
  Memory& both = memories_[name_of(source)];
  both = {std::max(own.last_write, both.last_write), own.is_external || both.is_external,
          own.is_returned || both.is_returned};
  sets_.merge(copy, source);
}

std::vector<std::vector<Id>> users_of(const Graph& graph) {
  std::vector<std::vector<Id>> users(graph.size());
  for (Id id = 0; id < size_of(graph); ++id) {
    for (const Id input : graph[id].inputs) {
      if (users[input].empty() || users[input].back() != id) users[input].push_back(id);
    }
  }
  return users;
}

}  // namespace castwise::graph
