#include <algorithm>
#include <array>
#include <numeric>

#include "graph/analysis.h"
#include "graph/passes.h"

namespace castwise::graph {
namespace {

void remove_unread_casts(Graph& graph) {
  std::vector<bool> kept(graph.size());
  for (Id id = size_of(graph) - 1; id >= 0; --id) {
    if (graph[id].kind != Kind::kCast) kept[id] = true;
    if (!kept[id]) continue;
    for (const Id input : graph[id].inputs) kept[input] = true;
  }
  Graph compact;
  compact.reserve(graph.size());
  std::vector<Id> moved_to(graph.size());
  for (Id id = 0; id < size_of(graph); ++id) {
    if (!kept[id]) continue;
    moved_to[id] = size_of(compact);
    for (Id& input : graph[id].inputs) input = moved_to[input];
    compact.push_back(std::move(graph[id]));
  }
  graph = std::move(compact);
}

class CastDropper {
 public:
  explicit CastDropper(Graph& graph)
      : graph_(graph),
        aliases_(graph),
        layout_matters_(graph.size()),
        latest_write_(graph.size(), -1),
        latest_casts_(graph.size(), {-1, -1, -1, -1, -1}) {
    for (const Node& node : graph) {
      if (node.kind == Kind::kJoin || (node.kind == Kind::kCast && node.aliased.empty())) continue;
      for (const Id input : node.inputs) layout_matters_[input] = true;
    }
  }

  void run() {
    std::vector<Id> stand_ins(graph_.size());
    std::iota(stand_ins.begin(), stand_ins.end(), 0);
    for (Id id = 0; id < size_of(graph_); ++id) {
      Node& node = graph_[id];
      for (Id& input : node.inputs) input = stand_ins[input];
      for (const int32_t at : node.written) latest_write_[aliases_.name_of(node.inputs[at])] = id;
      if (node.kind != Kind::kCast) continue;
      stand_ins[id] = stand_in_for(id);
      aliases_.share(id, stand_ins[id]);
    }
    remove_unread_casts(graph_);
  }

 private:
  bool is_unchanged_since(Id value, Id time) {
    return latest_write_[aliases_.name_of(value)] < time;
  }

  Id stand_in_for(Id id) {
    Node& cast = graph_[id];
    Id& source = cast.inputs[0];
    if (!cast.aliased.empty()) return source;

    if (const Node& before = graph_[source]; before.kind == Kind::kCast) {
      const Id first = before.inputs[0];
      const bool exact =
          before.dtype == graph_[first].dtype || is_wider(before.dtype, graph_[first].dtype);
      if (exact && is_unchanged_since(first, source) && is_unchanged_since(source, source)) {
        source = first;
      }
    }
    if (graph_[source].dtype == cast.dtype && (graph_[source].dense || !layout_matters_[id]) &&
        aliases_.may_share(id, source, id)) {
      return source;
    }
    Id& earlier = latest_casts_[source][static_cast<size_t>(cast.dtype)];
    if (earlier >= 0 && is_unchanged_since(source, earlier) &&
        aliases_.may_share(id, earlier, earlier)) {
      return earlier;
    }
    if (!aliases_.of(id).is_written()) earlier = id;
    return id;
  }

  Graph& graph_;
  Aliases aliases_;
  std::vector<bool> layout_matters_;
  std::vector<Id> latest_write_;                 // So far, to each memory.
  std::vector<std::array<Id, 5>> latest_casts_;  // Of each value, to each dtype.
};

}  // namespace

void drop_casts(Graph& graph) { CastDropper(graph).run(); }

}  // namespace castwise::graph
