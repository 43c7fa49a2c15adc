// What only the Python bindings can tell the engine. The defaults are for a C++ program.
#pragma once

#include <c10/core/TensorImpl.h>

#include "castwise/export.h"

namespace castwise::engine {

struct Host {
  /// Whether the tensor is an nn.Parameter. Called without the GIL.
  bool (*is_parameter)(const c10::TensorImpl&) = [](const c10::TensorImpl&) { return false; };
  /// The deleter of a slice of another storage, whose context is that storage.
  c10::DeleterFnPtr storage_slice_deleter = nullptr;
  /// The share of an accelerator's memory that this process may use. It may take the GIL.
  double (*memory_fraction)(c10::Device) = [](c10::Device) { return 1.0; };
};

CASTWISE_API Host& host();

}  // namespace castwise::engine
