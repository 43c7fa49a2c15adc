// Noticing writes to a storage, including those that leave the version counter alone.
//
// A watch is a one-shot mark, which PyTorch removes when anything asks for a mutable pointer. It
// cannot see a write through a pointer that was taken earlier, so it is *reliable* only once the
// storage has been seen without an alias that could hold one.
//
// Note [Watches and other threads]
// PyTorch reads and removes the mark without a lock, so setting it races with another thread's
// data_ptr(), and no lock of ours can prevent that. Each outcome is safe:
// - The other thread misses the new mark. Its pointer is then older than the watch.
// - It is still removing an old mark, and wipes the new one or the flag that makes PyTorch look for
//   it. We read both at every use, and take either for a write.
// - It finds a mark that we remove before it is called. This one could crash, so a mark is never
//   removed while ops may run: it stays after the region, until the next write.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

namespace castwise::engine {

struct Watch {
  /// Changes whenever the storage may have been written. Zero if it cannot be watched, as none can
  /// before PyTorch 2.13: its only mark, copy-on-write, frees twice if two threads ask for a
  /// pointer.
  uint64_t number = 0;
  bool is_reliable = false;
};

/// Callers synchronise.
class Watches {
 public:
  /// Starts a watch if there is none. The running call holds `references` to the tensor.
  Watch of(const at::Tensor& weight, size_t references);

  /// For when no other thread is using the storage.
  static void stop(c10::StorageImpl& storage);
  /// For when no other thread is running ops. Freeing what it returns may take the GIL.
  std::vector<c10::Storage> stop_all();

 private:
  struct Watched {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Keeps the address from being reused.
    Watch watch = {};
  };

  std::unordered_map<const c10::StorageImpl*, Watched> watched_;
  size_t next_sweep_ = 0;
  uint64_t last_number_ = 0;
};

/// False for shared memory, and for memory that was imported from another library.
bool is_private(const c10::Storage& storage);

/// Whether anything else can reach a tensor's memory. A NumPy array holds a tensor of its own, and
/// a DLPack capsule the very one that it was given. Not counted are the tensor's owner, the tensor
/// that it views, the running call's `references` to it, and some `known_tensors` on its storage.
bool may_have_alias(const at::Tensor& tensor, size_t references, size_t known_tensors = 0);

}  // namespace castwise::engine
