#include "engine/write_watch.h"

#include <ATen/MapAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>

#include "engine/host.h"

namespace castwise::engine {
namespace {

/// As the weights of from_pretrained and torch.load(mmap=True) are.
bool is_private_mapping(const c10::DataPtr& data) {
  if (data.get_deleter() == host().storage_slice_deleter) {
    return is_private_mapping(static_cast<const c10::StorageImpl*>(data.get_context())->data_ptr());
  }
  const at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(data);
  return mapping != nullptr && mapping->flags() == 0;
}

/// Rules out shared memory and imports, by their deleters, and NumPy exports.
bool is_ours_alone(const c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage.data_ptr();
  if (const c10::Allocator* allocator = storage.allocator()) {
    return storage.resizable() && data.get_deleter() == allocator->raw_deleter();
  }
  // torch.load leaves no allocator.
  return data.get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter() ||
         is_private_mapping(data);
}

}  // namespace

Host& host() {
  static Host instance;
  return instance;
}

#if __has_include(<c10/core/StorageMaterializer.h>)

bool start_watching(c10::StorageImpl& storage) {
  if (storage.has_materializer() || !is_ours_alone(storage)) return false;
  storage.set_materializer([](c10::StorageImpl* /*written*/) {});
  return true;
}

bool is_still_watched(const c10::StorageImpl& storage) {
  return storage.has_materializer() && !c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

void stop_watching(c10::StorageImpl& storage) {
  if (is_still_watched(storage)) storage.clear_materializer();
}

#else

// Before PyTorch 2.13 the mark is copy-on-write with no second owner, so a write copies nothing.
// Mapped storages cannot take it.

bool start_watching(c10::StorageImpl& storage) {
  return is_ours_alone(storage) && c10::impl::cow::lazy_clone_storage(storage);
}

bool is_still_watched(const c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

void stop_watching(c10::StorageImpl& storage) {
  if (is_still_watched(storage)) storage.mutable_data();
}

#endif

}  // namespace castwise::engine
