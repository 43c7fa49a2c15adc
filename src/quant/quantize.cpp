#include "quant/quantize.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linspace.h>

#include <cmath>

#include "cpu/product.h"
#include "quant/weight.h"

namespace castwise::quant {
namespace {

using cpu::ceil_div;

/// For each of seven decades, the centres of 1, 2, 4, ... parts of it, in both signs; 0; and 1.
at::Tensor nested_values() {
  std::vector<at::Tensor> values{at::arange(2, at::kFloat)};
  for (int decade = 0; decade < 7; ++decade) {
    const at::Tensor edges = at::linspace(0.1, 1, (1 << decade) + 1, at::kFloat);
    const at::Tensor centres = (edges.slice(0, 0, -1) + edges.slice(0, 1)) / 2;
    values.push_back(centres * std::pow(10.0, decade - 6));
    values.push_back(-values.back());
  }
  return std::get<0>(at::cat(values).sort());
}

template <class Scalar>
void encode(const at::Tensor& weight, const format::Codebook& codebook, int64_t blocksize,
            uint8_t* packed, float* absmax) {
  const auto* elements = weight.const_data_ptr<Scalar>();
  const int64_t count = weight.numel();
  const int64_t grain = (1 << 14) / blocksize;
  at::parallel_for(0, ceil_div(count, blocksize), grain, [&](int64_t begin, int64_t end) {
    std::array<float, format::kLargestBlock> wide;
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block * blocksize;
      const int64_t length = std::min(blocksize, count - first);
      std::copy_n(elements + first, length, wide.begin());
      absmax[block] =
          codebook.encode(std::span(wide).first(length), length < blocksize, packed + first / 2);
    }
  });
}

void nest(const at::Tensor& scales, std::span<at::Tensor> parts) {
  parts[3] = nested_values();
  parts[4] = scales.numel() == 0 ? scales.sum() : scales.mean();
  TORCH_CHECK_VALUE(std::isfinite(parts[4].item<float>()),
                    "the weight is too large for nested statistics: their sum overflows");
  const at::Tensor centred = scales - parts[4];
  const std::span all(centred.const_data_ptr<float>(), centred.numel());
  const std::span<const float, format::kNestedCodes> values(parts[3].const_data_ptr<float>(),
                                                            format::kNestedCodes);
  auto* codes = parts[1].mutable_data_ptr<uint8_t>();
  auto* absmax = parts[2].mutable_data_ptr<float>();
  at::parallel_for(0, parts[2].numel(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block * format::kNestedBlock;
      const int64_t length = std::min(format::kNestedBlock, std::ssize(all) - first);
      absmax[block] = format::encode_nested(all.subspan(first, length), values, codes + first);
    }
  });
}

}  // namespace

std::vector<at::Tensor> empty_parts(const at::Tensor& weight, int64_t blocksize,
                                    std::string_view quant_type, bool nested,
                                    at::ScalarType storage) {
  codebook_for(quant_type, blocksize);
  const at::ScalarType dtype = weight.scalar_type();
  TORCH_CHECK_VALUE(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16,
                    "the weight is ", dtype, "; it must be float32, float16 or bfloat16");
  const int64_t count = weight.sym_numel().guard_int(__FILE__, __LINE__);
  const int64_t blocks = ceil_div(count, blocksize);
  const auto part = [&](c10::IntArrayRef sizes, at::ScalarType type) {
    return at::empty(sizes, weight.options().dtype(type));
  };
  const at::Tensor packed = part({packed_length(count, storage), 1}, storage);
  if (!nested) return {packed, part({blocks}, at::kFloat)};
  return {packed, part({blocks}, at::kByte),
          part({ceil_div(blocks, format::kNestedBlock)}, at::kFloat),
          part({format::kNestedCodes}, at::kFloat), part({}, at::kFloat)};
}

std::vector<at::Tensor> quantize(const at::Tensor& weight, int64_t blocksize,
                                 std::string_view quant_type, bool nested, at::ScalarType storage) {
  const at::Tensor dense = weight.detach().cpu().contiguous();
  std::vector<at::Tensor> parts = empty_parts(dense, blocksize, quant_type, nested, storage);
  const at::Tensor scales = nested ? at::empty(parts[1].sizes(), at::kFloat) : parts[1];
  auto* packed = static_cast<uint8_t*>(parts[0].mutable_data_ptr());
  std::fill(packed + dense.numel() / 2, packed + parts[0].nbytes(), 0);

  auto* encoder = encode<float>;
  if (dense.scalar_type() == at::kHalf) encoder = encode<at::Half>;
  if (dense.scalar_type() == at::kBFloat16) encoder = encode<at::BFloat16>;
  encoder(dense, codebook_for(quant_type, blocksize), blocksize, packed,
          scales.mutable_data_ptr<float>());
  TORCH_CHECK_VALUE(scales.isfinite().all().item<bool>(), "the weight holds inf or NaN");

  if (nested) nest(scales, parts);
  for (at::Tensor& part : parts) part = part.to(weight.device());
  return parts;
}

}  // namespace castwise::quant
