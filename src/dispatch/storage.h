// Whether a tensor's elements are really there. FSDP frees a weight by resizing its storage to
// nothing, which leaves the tensor's sizes as they were.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

namespace castwise::dispatch {

inline size_t bytes_spanned(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

/// For a strided tensor.
inline bool has_its_data(const at::Tensor& tensor) {
  return tensor.storage().nbytes() >= bytes_spanned(tensor);
}

/// For a kernel that is about to read or write through a raw pointer.
inline void check_has_its_data(std::string_view op, std::string_view name,
                               const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || tensor.layout() != at::kStrided) return;
  TORCH_CHECK(has_its_data(tensor), op, ": ", name, " has shape ", tensor.sizes(), " and needs ",
              bytes_spanned(tensor), " bytes, but its storage has ", tensor.storage().nbytes(),
              ". The storage was freed or shrunk, as FSDP does between uses of a weight");
}

}  // namespace castwise::dispatch
