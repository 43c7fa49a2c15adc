// What the cast passes need to know of a traced program: no ops and no tensors.
#pragma once

#include <cstdint>
#include <vector>

#include "castwise/export.h"

namespace castwise::graph {

using Id = int32_t;

/// Everything that is not one of these floats is kOther.
enum class Dtype : uint8_t { kOther, kBf16, kFp16, kFp32, kFp64 };

enum class Kind : uint8_t {
  kInput,   // The caller's tensor.
  kWeight,  // The program's own, which may be stored in another dtype.
  kCast,    // Of its one input. It copies, unless it has an alias.
  kView,    // Moves data, into a layout that depends on its input's: a view, reshape or clone.
  kJoin,    // Moves data, into new memory of its own layout: cat, stack or a gather.
  kOther,
  kOutput,  // Hands its inputs to the caller, who may write to them.
};

struct Node {
  Kind kind = Kind::kOther;
  Dtype dtype = Dtype::kOther;
  /// Negative for a list of tensors.
  int64_t elements = 0;
  /// Whether a cast would keep the strides.
  bool dense = true;
  /// Earlier nodes. Those whose data a view or a join moves come first.
  std::vector<Id> inputs;
  int32_t moved = 0;
  /// Positions in `inputs`: whose memory the result may share, and which are written to.
  std::vector<int32_t> aliased;
  std::vector<int32_t> written;
  /// Its index in the graph that was given, or -1 for a new cast.
  Id origin = -1;

  bool moves_data() const { return kind == Kind::kView || kind == Kind::kJoin; }
};

/// In order of execution.
using Graph = std::vector<Node>;

/// Runs every pass. No result changes by a bit, and the casts do not grow in number. Throws
/// std::invalid_argument for a node that refers to a later one, or to an input that it lacks.
CASTWISE_API Graph optimize(Graph graph);

}  // namespace castwise::graph
