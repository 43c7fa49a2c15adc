// Takes back what a run writes to tensors that were there before it: buffers, weights, inputs.
#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <tuple>
#include <unordered_set>
#include <vector>

namespace castwise::probe {

class UndoLog {
 public:
  /// The run made this tensor, so writes to it need no record.
  void note_new(const at::Tensor& tensor) {
    if (tensor.has_storage()) new_.insert(tensor.storage().unsafeGetStorageImpl());
  }

  void before_write(const at::Tensor& tensor) {
    if (!tensor.has_storage()) return;
    const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    if (new_.contains(storage)) return;
    if (seen_
            .emplace(storage, tensor.storage_offset(), tensor.sizes().vec(), tensor.strides().vec())
            .second) {
      // Without the version counter, which would fail a backward pass that is pending.
      saved_.emplace_back(tensor.variable_data(), tensor.clone());
    }
  }

  /// Returns whether there was anything to take back.
  bool undo() {
    const bool any = !saved_.empty();
    for (; !saved_.empty(); saved_.pop_back()) saved_.back().first.copy_(saved_.back().second);
    seen_.clear();
    new_.clear();
    return any;
  }

 private:
  using Sizes = std::vector<int64_t>;

  // Older tensors are alive all along, so no new one can have the address of one.
  std::unordered_set<const c10::StorageImpl*> new_;
  std::set<std::tuple<const c10::StorageImpl*, int64_t, Sizes, Sizes>> seen_;
  std::vector<std::pair<at::Tensor, at::Tensor>> saved_;
};

}  // namespace castwise::probe
