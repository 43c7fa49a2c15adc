// Quantising a weight. It runs on the CPU whatever the device, so that all give the same codes.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace castwise::quant {

/// The packed weight and absmax; if `nested`, then nested_absmax, nested_quant_map and
/// nested_offset too. Throws c10::ValueError for a weight that holds inf or NaN.
std::vector<at::Tensor> quantize(const at::Tensor& weight, int64_t blocksize,
                                 std::string_view quant_type, bool nested, at::ScalarType storage);

/// The same tensors, without their values.
std::vector<at::Tensor> empty_parts(const at::Tensor& weight, int64_t blocksize,
                                    std::string_view quant_type, bool nested,
                                    at::ScalarType storage);

}  // namespace castwise::quant
