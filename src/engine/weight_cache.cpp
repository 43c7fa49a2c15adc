#include "engine/weight_cache.h"

#include <ATen/CachedTensorUtils.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "engine/cached_copy.h"
#include "engine/free_memory.h"
#include "engine/host.h"
#include "engine/region.h"
#include "engine/tensors.h"
#include "engine/write_watch.h"

namespace castwise::engine::weight_cache {
namespace {

/// Compared on each hit, against writes through a pointer that is older than the watch.
constexpr int64_t kSampledElements = 32;
/// Copies that PyTorch would not keep may take this share of the free memory.
constexpr int64_t kFreeMemoryDivisor = 3;
/// Up to this much is granted without asking, which takes longer than casting a small weight.
constexpr int64_t kUnmeteredBytes = 1 << 20;
/// Bounds the search in a storage that is cut into ever new views.
constexpr size_t kMostViews = 1024;

struct Entry {
  CastKey key;
  int64_t version = 0;
  c10::Storage copy = {};  // Null after a first use that did not keep one.
};

/// The casts of one storage.
struct Record {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::vector<Entry> entries;
  bool watched = false;
  /// Changes with each new watch, so that a cast begun under an older one is not kept.
  uint64_t watch_number = 0;
  /// Something took a mutable pointer without counting a version, and may still hold it.
  bool exposed = false;
};

/// Freeing a storage may take the GIL, so it waits until the mutex is released.
using Garbage = std::vector<Record>;

struct Cache {
  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, Record> records;
  std::unordered_map<c10::Device, int64_t> budgets;
  int64_t optional_bytes = 0;
  int64_t sweep_credit = 0;
  uint64_t watches = 0;
  std::atomic<bool> hears_region_end = false;
};

Cache& cache() {
  static auto* instance = new Cache;  // Never destroyed: PyTorch's cache may call us at exit.
  return *instance;
}

const at::TensorBase& root_of(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base() : tensor;
}

bool is_trainable(const at::TensorBase& tensor) {
  return tensor.requires_grad() && tensor.is_leaf();
}

bool is_capturing_graph(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return false;
  const auto stream = CastKey(tensor, at::kHalf).stream;
  // Where PyTorch cannot tell us, any stream but the default one may be.
  return [](const auto& current) {
    if constexpr (requires { current.is_capturing(); }) {
      return current.is_capturing();
    } else {
      return current.id() != 0;
    }
  }(stream);
}

bool ensure_cleared_at_region_end() {
  Cache& state = cache();
  if (state.hears_region_end.exchange(true)) return true;
  const bool arranged = call_when_cache_clears([] {
    cache().hears_region_end = false;
    clear();
  });
  if (!arranged) state.hears_region_end = false;
  return arranged;
}

/// Drops the copies of dead weights, at a cost that the bytes cached since the last time repay.
void sweep(Cache& state, int64_t new_bytes, Garbage& garbage) {
  state.sweep_credit += 1 + new_bytes / 64;
  if (state.sweep_credit < static_cast<int64_t>(state.records.size())) return;
  state.sweep_credit = 0;
  std::erase_if(state.records, [&](auto& item) {
    if (!item.second.storage.expired()) return false;
    garbage.push_back(std::move(item.second));
    return true;
  });
}

bool reserve_optional(Cache& state, c10::Device device, int64_t bytes) {
  if (state.optional_bytes + bytes > kUnmeteredBytes) {
    const auto [budget, is_new] = state.budgets.try_emplace(device);
    if (is_new) budget->second = free_memory(device) / kFreeMemoryDivisor;
    if (budget->second < bytes) return false;
    budget->second -= bytes;
  }
  state.optional_bytes += bytes;
  return true;
}

void drop_copy(Entry& entry, const Record& record, Garbage& garbage) {
  if (!entry.copy) return;
  garbage.push_back({record.storage, {entry}});
  entry.copy = {};
}

/// What one look at the cache found out.
struct Lookup {
  c10::Storage copy = {};
  bool exposed = false;
  /// Nonzero if a new cast should be kept.
  uint64_t watch_number = 0;
};

Lookup look_up(const at::Tensor& weight, const CastKey& key, bool keep_first_use) {
  Cache& state = cache();
  c10::StorageImpl& storage = *weight.storage().unsafeGetStorageImpl();
  const int64_t version = version_of(weight);
  const int64_t bytes = 2 * weight.numel();
  Garbage garbage;
  const std::scoped_lock lock(state.mutex);

  // A weak pointer keeps the address from being reused.
  auto found = state.records.find(&storage);
  if (found == state.records.end()) {
    sweep(state, bytes, garbage);
    found = state.records.emplace(&storage, Record{weight.storage().getWeakStorageImpl()}).first;
  }
  Record& record = found->second;
  auto entry = std::ranges::find(record.entries, key, &Entry::key);
  const bool used_before = entry != record.entries.end();
  if (!used_before) {
    if (record.entries.size() == kMostViews) return {};
    entry = record.entries.insert(entry, {key, version});
  }

  if (record.watched && !is_still_watched(storage)) {
    record.watched = false;
    record.exposed |= entry->version == version;
    for (Entry& stale : record.entries) drop_copy(stale, record, garbage);
  }
  if (std::exchange(entry->version, version) != version) drop_copy(*entry, record, garbage);
  if (entry->copy) return {entry->copy, record.exposed, record.watch_number};

  if (!keep_first_use && !used_before) return {};
  if (!record.watched) {
    record.watched = start_watching(storage);
    record.watch_number = ++state.watches;
  }
  if (!record.watched) return {};
  if (!keep_first_use && !reserve_optional(state, weight.device(), bytes)) return {};
  return {{}, record.exposed, record.watch_number};
}

void keep(const at::Tensor& weight, const CastKey& key, uint64_t watch_number,
          const at::Tensor& cast) {
  // A dispatch mode may have returned anything.
  if (!is_plain(cast) || cast.strides() != weight.strides() || cast.storage_offset() != 0) return;
  Cache& state = cache();
  c10::Storage copy = cast.storage();
  const std::scoped_lock lock(state.mutex);
  const auto found = state.records.find(weight.storage().unsafeGetStorageImpl());
  if (found == state.records.end() || found->second.watch_number != watch_number) return;
  const auto entry = std::ranges::find(found->second.entries, key, &Entry::key);
  if (entry != found->second.entries.end()) std::swap(entry->copy, copy);
}

}  // namespace

bool accepts(const at::Tensor& tensor, bool named_weight) {
  // Other devices write without asking for a mutable pointer.
  if (!tensor.is_cpu() && !tensor.is_cuda() && !tensor.is_xpu()) return false;
  if (!region_allows_caching() || !is_plain(tensor) || tensor.numel() == 0) return false;
  const at::TensorBase& root = root_of(tensor);
  const bool is_weight = is_trainable(root) || host().is_parameter(*root.unsafeGetTensorImpl()) ||
                         (named_weight && !root.requires_grad());
  return is_weight && current_watcher() != Watcher::kTracer &&
         !at::caching::is_cached_tensor(tensor) && !is_capturing_graph(tensor);
}

at::Tensor cast(const at::Tensor& weight, at::ScalarType dtype, bool can_read_directly) {
  // FSDP frees a weight by resizing its storage to nothing. The op then raises its own error.
  const bool has_data = weight.storage().nbytes() >= weight.nbytes();
  const CastKey key(weight, dtype);
  // A weight in training is cast for its backward pass anyway. Other copies must earn their memory.
  const bool keep_first_use =
      is_trainable(root_of(weight)) && !c10::InferenceMode::is_enabled() && !can_read_directly;
  const Lookup found =
      has_data && ensure_cleared_at_region_end() ? look_up(weight, key, keep_first_use) : Lookup{};

  // Comparing every element costs more than reading the weight.
  if (can_read_directly && (found.exposed || found.watch_number == 0)) return {};
  const int64_t compared = found.exposed ? weight.numel() : kSampledElements;
  if (found.copy && (!weight.is_cpu() || elements_match(weight, found.copy, dtype, compared))) {
    return use_of(weight, found.copy, dtype);
  }
  at::Tensor result = weight.to(dtype);
  if (found.watch_number != 0) keep(weight, key, found.watch_number, result);
  return result;
}

void forget(const c10::Storage& storage) {
  Cache& state = cache();
  decltype(state.records)::node_type dropped;
  const std::scoped_lock lock(state.mutex);
  dropped = state.records.extract(storage.unsafeGetStorageImpl());
  if (dropped && dropped.mapped().watched) stop_watching(*storage.unsafeGetStorageImpl());
}

void clear() {
  Cache& state = cache();
  decltype(state.records) dropped;
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> alive;
  const std::scoped_lock lock(state.mutex);
  dropped.swap(state.records);
  state.budgets.clear();
  state.optional_bytes = 0;
  for (const auto& [address, record] : dropped) {
    if (record.watched && alive.emplace_back(record.storage.lock())) stop_watching(*alive.back());
  }
}

Usage usage() {
  Cache& state = cache();
  const std::scoped_lock lock(state.mutex);
  Usage total;
  for (const auto& [address, record] : state.records) {
    for (const Entry& entry : record.entries) {
      if (!entry.copy) continue;
      ++total.copies;
      total.bytes += static_cast<int64_t>(entry.copy.nbytes());
    }
  }
  return total;
}

}  // namespace castwise::engine::weight_cache
