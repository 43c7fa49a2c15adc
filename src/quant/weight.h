// A quantised weight, as the arguments that every 4-bit op starts with.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

#include "format/codebook.h"

#define CASTWISE_WEIGHT_ARGUMENTS                                                   \
  "Tensor packed, Tensor absmax, Tensor? nested_absmax, Tensor? nested_quant_map, " \
  "Tensor? nested_offset, int[] shape, int blocksize, str quant_type"

namespace castwise::quant {

/// Throws c10::ValueError for a block size or a type that the format lacks.
const format::Codebook& codebook_for(std::string_view quant_type, int64_t blocksize);

/// Bytes are padded to a whole element of the storage type.
int64_t packed_length(int64_t elements, at::ScalarType storage);

struct Weight {
  static constexpr size_t kArguments = 8;

  /// Throws c10::ValueError unless the parts fit each other, so that no read is out of bounds.
  explicit Weight(std::span<const c10::IValue> args);

  bool is_nested() const { return nested_absmax.defined(); }

  /// The tensors must be on the CPU, and outlive the result.
  format::Coded coded() const;

  /// These two are written in ATen ops, for any device.
  at::Tensor scales() const;
  at::Tensor decode_rows(const at::Tensor& scales, int64_t first, int64_t count,
                         at::ScalarType dtype) const;

  /// Calls body(first_row, rows) for parts of about `elements` each.
  template <class Body>
  void for_parts(int64_t elements, const Body& body) const {
    const int64_t step = std::max<int64_t>(elements / std::max<int64_t>(cols, 1), 1);
    for (int64_t row = 0; row < rows; row += step) body(row, std::min(step, rows - row));
  }

  at::Tensor packed;
  at::Tensor absmax;
  at::Tensor nested_absmax;
  at::Tensor nested_quant_map;
  at::Tensor nested_offset;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t blocksize;
  const format::Codebook* codebook;
};

}  // namespace castwise::quant
