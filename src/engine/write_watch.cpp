#include "engine/write_watch.h"

#include <ATen/MapAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/variable.h>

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

/// Its owner has one reference, and so has the node that adds up its gradient.
bool has_more_references(const at::TensorBase& tensor, size_t others) {
  const bool accumulates = torch::autograd::impl::try_get_grad_accumulator(tensor) != nullptr;
  return tensor.use_count() > 1 + size_t{accumulates} + others;
}

#if __has_include(<c10/core/StorageMaterializer.h>)

void mark(c10::StorageImpl* /*written*/) {}

// Both members are private. An explicit instantiation may name them all the same.
bool is_marked(const c10::StorageImpl& storage);
bool looks_for_mark(const c10::StorageImpl& storage);

template <auto Mark, auto Flag>
struct PrivateMembers {
  friend bool is_marked(const c10::StorageImpl& storage) { return storage.*Mark == mark; }
  friend bool looks_for_mark(const c10::StorageImpl& storage) { return storage.*Flag; }
};

template struct PrivateMembers<&c10::StorageImpl::materialize_fn_,
                               &c10::StorageImpl::has_mutable_data_ptr_check_>;

bool is_watched(const c10::StorageImpl& storage) {
  return is_marked(storage) && looks_for_mark(storage);
}

void remove_mark(c10::StorageImpl& storage) {
  if (is_marked(storage)) storage.clear_materializer();
}

/// False if the place is taken: by copy-on-write, or by a mark that PyTorch no longer looks for.
bool set_mark(c10::StorageImpl& storage) {
  if (storage.has_materializer()) return false;
  storage.set_materializer(mark);
  return true;
}

#else

bool is_watched(const c10::StorageImpl& /*storage*/) { return false; }
void remove_mark(c10::StorageImpl& /*storage*/) {}
bool set_mark(c10::StorageImpl& /*storage*/) { return false; }

#endif

}  // namespace

Host& host() {
  static Host instance;
  return instance;
}

bool is_private(const c10::Storage& storage) {
  const c10::DataPtr& data = storage.data_ptr();
  if (const c10::Allocator* allocator = storage.allocator()) {
    return data.get_deleter() == allocator->raw_deleter();
  }
  // torch.load leaves no allocator.
  return data.get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter() ||
         is_private_mapping(data);
}

bool may_have_alias(const at::Tensor& tensor, size_t references, size_t known_tensors) {
  const c10::Storage& storage = tensor.storage();
  // A storage's Python object has a reference too, and asks for a pointer each time it writes.
  const bool has_object = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  const bool has_base = tensor.is_view() && tensor._base().is_alias_of(tensor);
  return storage.use_count() > 1 + known_tensors + size_t{has_object} + size_t{has_base} ||
         has_more_references(tensor, references) ||
         (has_base && has_more_references(tensor._base(), 1));
}

Watch Watches::of(const at::Tensor& weight, size_t references) {
  c10::StorageImpl& storage = *weight.storage().unsafeGetStorageImpl();
  auto found = watched_.find(&storage);
  if (found == watched_.end()) {
    if (watched_.size() >= next_sweep_) {
      std::erase_if(watched_, [](const auto& item) { return item.second.storage.expired(); });
      next_sweep_ = 2 * watched_.size() + 64;
    }
    found = watched_.emplace(&storage, Watched{weight.storage().getWeakStorageImpl()}).first;
  }
  Watch& watch = found->second.watch;
  if (!is_watched(storage)) {
    watch = {is_private(weight.storage()) && set_mark(storage) ? ++last_number_ : 0};
  }
  // After the mark is set: an alias is counted before it asks for its pointer, so one or the other
  // shows it.
  if (watch.number != 0 && !watch.is_reliable) {
    watch.is_reliable = !may_have_alias(weight, references);
  }
  return watch;
}

void Watches::stop(c10::StorageImpl& storage) { remove_mark(storage); }

std::vector<c10::Storage> Watches::stop_all() {
  std::vector<c10::Storage> alive;
  for (const auto& [address, watched] : std::exchange(watched_, {})) {
    if (alive.emplace_back(watched.storage.lock())) stop(*alive.back().unsafeGetStorageImpl());
  }
  return alive;
}

}  // namespace castwise::engine
