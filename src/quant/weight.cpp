#include "quant/weight.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <bit>

#include "cpu/product.h"
#include "dispatch/storage.h"

namespace castwise::quant {
namespace {

using cpu::ceil_div;

at::Tensor dense_or_undefined(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() ? value.toTensor().contiguous()
                                                        : at::Tensor{};
}

}  // namespace

const format::Codebook& codebook_for(std::string_view quant_type, int64_t blocksize) {
  const format::Codebook* codebook = format::Codebook::find(quant_type);
  TORCH_CHECK_VALUE(codebook != nullptr, "quant_type is \"", quant_type,
                    "\"; it must be \"nf4\" or \"fp4\"");
  TORCH_CHECK_VALUE(blocksize >= format::kSmallestBlock && blocksize <= format::kLargestBlock &&
                        std::has_single_bit(static_cast<uint64_t>(blocksize)),
                    "blocksize is ", blocksize, "; it must be a power of two from ",
                    format::kSmallestBlock, " to ", format::kLargestBlock);
  return *codebook;
}

int64_t packed_length(int64_t elements, at::ScalarType storage) {
  return ceil_div(elements, 2 * static_cast<int64_t>(c10::elementSize(storage)));
}

Weight::Weight(std::span<const c10::IValue> args)
    : packed(dense_or_undefined(args[0])),
      absmax(dense_or_undefined(args[1])),
      nested_absmax(dense_or_undefined(args[2])),
      nested_quant_map(dense_or_undefined(args[3])),
      nested_offset(dense_or_undefined(args[4])),
      blocksize(args[6].toInt()),
      codebook(&codebook_for(args[7].toStringView(), blocksize)) {
  const c10::DimVector shape = args[5].toDimVector();
  constexpr int64_t kLongest = std::numeric_limits<int32_t>::max();
  TORCH_CHECK_VALUE(shape.size() == 2 && std::min(shape[0], shape[1]) >= 0 &&
                        std::max(shape[0], shape[1]) <= kLongest,
                    "the weight's shape is ", c10::IntArrayRef(shape),
                    "; it must be two sizes below 2^31");
  rows = shape[0];
  cols = shape[1];

  const auto expect = [&](const char* name, const at::Tensor& part, at::ScalarType dtype,
                          int64_t length) {
    TORCH_CHECK_VALUE(part.defined(), name, " is missing");
    TORCH_CHECK_VALUE(part.scalar_type() == dtype && part.sym_numel() == length, name, " has ",
                      part.sym_numel(), " elements of ", part.scalar_type(), "; a ", rows, " x ",
                      cols, " weight in blocks of ", blocksize, " needs ", length, " of ", dtype);
    TORCH_CHECK_VALUE(part.device() == packed.device(), name, " is on ", part.device(),
                      ", but the packed weight is on ", packed.device());
  };
  const int64_t blocks = ceil_div(rows * cols, blocksize);
  expect("the packed weight", packed, packed.scalar_type(),
         packed_length(rows * cols, packed.scalar_type()));
  expect("absmax", absmax, is_nested() ? at::kByte : at::kFloat, blocks);
  if (!is_nested()) return;
  expect("nested_absmax", nested_absmax, at::kFloat, ceil_div(blocks, format::kNestedBlock));
  expect("nested_quant_map", nested_quant_map, at::kFloat, format::kNestedCodes);
  expect("nested_offset", nested_offset, at::kFloat, 1);
}

format::Coded Weight::coded() const {
  for (const at::Tensor* part :
       {&packed, &absmax, &nested_absmax, &nested_quant_map, &nested_offset}) {
    dispatch::check_has_its_data("castwise.Linear4bit", "a part of the weight", *part);
  }
  format::Coded coded{.packed = static_cast<const uint8_t*>(packed.const_data_ptr()),
                      .values = codebook->values().data(),
                      .block_shift = std::countr_zero(static_cast<uint64_t>(blocksize)),
                      .absmax = (is_nested() ? nested_absmax : absmax).const_data_ptr<float>()};
  if (is_nested()) {
    coded.nested_codes = absmax.const_data_ptr<uint8_t>();
    coded.nested_values = nested_quant_map.const_data_ptr<float>();
    coded.nested_offset = *nested_offset.const_data_ptr<float>();
  }
  return coded;
}

at::Tensor Weight::scales() const {
  if (!is_nested()) return absmax.flatten();
  const at::Tensor each = nested_absmax.flatten().repeat_interleave(format::kNestedBlock);
  return nested_quant_map.flatten().index_select(0, absmax.flatten().to(at::kInt)) *
             each.narrow(0, 0, absmax.numel()) +
         nested_offset.flatten();
}

at::Tensor Weight::decode_rows(const at::Tensor& scales, int64_t first, int64_t count,
                               at::ScalarType dtype) const {
  const int64_t begin = first * cols / blocksize;
  const int64_t end = ceil_div((first + count) * cols, blocksize);
  const at::Tensor bytes =
      packed.flatten().view(at::kByte).slice(0, begin * blocksize / 2, end * blocksize / 2);
  const at::Tensor codes = at::stack({bytes.bitwise_right_shift(4), bytes.bitwise_and(0xF)}, 1);
  const at::Tensor values =
      at::tensor(c10::ArrayRef<float>(codebook->values().data(), format::kCodes), scales.options());
  const int64_t skipped = first * cols - begin * blocksize;
  const auto wanted = [&](const at::Tensor& all) { return all.narrow(0, skipped, count * cols); };
  return values.index_select(0, wanted(codes.flatten()).to(at::kInt))
      .mul_(wanted(scales.slice(0, begin, end).repeat_interleave(blocksize)))
      .view({count, cols})
      .to(dtype);
}

}  // namespace castwise::quant
