// What the passes share: which values may be the same memory, and who writes to it.
#pragma once

#include "graph/graph.h"

namespace castwise::graph {

/// Whether `wide` holds every value of `narrow`, and more.
constexpr bool is_wider(Dtype wide, Dtype narrow) {
  return narrow != Dtype::kOther && wide >= Dtype::kFp32 && wide > narrow;
}

inline Id size_of(const Graph& graph) { return static_cast<Id>(graph.size()); }

class DisjointSets {
 public:
  explicit DisjointSets(Id count);
  Id find(Id id);
  /// The set keeps the name of `into`.
  void merge(Id id, Id into) { parents_[find(id)] = find(into); }

 private:
  std::vector<Id> parents_;
};

/// The memory that a value and all its possible aliases occupy.
struct Memory {
  Id last_write = -1;
  bool is_external = false;  // An input or a weight.
  bool is_returned = false;

  bool is_written() const { return last_write >= 0; }
};

class Aliases {
 public:
  explicit Aliases(const Graph& graph);

  Id name_of(Id value) { return sets_.find(value); }
  const Memory& of(Id value) { return memories_[name_of(value)]; }

  /// Whether nobody could tell if `copy`, made at `time`, were the same memory as `source`.
  bool may_share(Id copy, Id source, Id time);
  void share(Id copy, Id source);

 private:
  DisjointSets sets_;
  std::vector<Memory> memories_;
};

/// For each node, the nodes that read it, once each.
std::vector<std::vector<Id>> users_of(const Graph& graph);

}  // namespace castwise::graph
