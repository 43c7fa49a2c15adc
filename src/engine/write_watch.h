// Noticing writes to a storage, including those that leave the version counter alone.
//
// A watch is a one-shot mark, which PyTorch removes when anything asks for a mutable pointer. It
// cannot see a write through a pointer that was taken earlier. Callers synchronise.
#pragma once

#include <c10/core/StorageImpl.h>

namespace castwise::engine {

/// False, with nothing changed, if something outside PyTorch may hold a pointer to this memory.
bool start_watching(c10::StorageImpl& storage);

/// For a storage that we began to watch: whether it has not been written since.
bool is_still_watched(const c10::StorageImpl& storage);

void stop_watching(c10::StorageImpl& storage);

}  // namespace castwise::engine
