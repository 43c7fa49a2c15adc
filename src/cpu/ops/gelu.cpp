#include "cpu/ops/gelu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/gelu_cpu_dispatch.h>

#include <numeric>

#include "cpu/runtime.h"

namespace castwise::cpu {
namespace {

constexpr int64_t kValues = 1 << 16;
/// Below this, fetching the table into the cache costs more than it saves.
constexpr int64_t kLeastElements = 1 << 14;
constexpr int64_t kLookupCost = 16;

template <at::ScalarType Dtype, bool Tanh>
const uint16_t* table() {
  static const auto results = [] {
    std::vector<uint16_t> values(kValues);
    const at::Tensor inputs = at::detail::empty_cpu({kValues}, Dtype);
    auto* bits = static_cast<uint16_t*>(inputs.mutable_data_ptr());
    std::iota(bits, bits + kValues, uint16_t{0});
    const at::Tensor outputs = at::cpu::gelu(inputs, Tanh ? "tanh" : "none");
    std::memcpy(values.data(), outputs.const_data_ptr(), outputs.nbytes());
    return values;
  }();
  return results.data();
}

template <at::ScalarType Dtype>
const uint16_t* table_for(std::string_view approximation) {
  if (approximation == "tanh") return table<Dtype, true>();
  return approximation == "none" ? table<Dtype, false>() : nullptr;
}

}  // namespace

Results gelu(const Call& call) {
  const at::Tensor& input = call.args[0].toTensor();
  if (input.numel() < kLeastElements || !input.is_non_overlapping_and_dense()) return {};
  const std::string_view approximation = call.args[1].toStringView();
  const uint16_t* results = call.dtype == at::kHalf ? table_for<at::kHalf>(approximation)
                                                    : table_for<at::kBFloat16>(approximation);
  if (results == nullptr) return {};

  const at::Tensor out = at::detail::empty_strided_cpu(input.sizes(), input.strides(), call.dtype);
  const auto* source = static_cast<const uint16_t*>(input.const_data_ptr());
  auto* target = static_cast<uint16_t*>(out.mutable_data_ptr());
  parallel(input.numel(), kLookupCost, [&](int64_t begin, int64_t end) {
#pragma GCC unroll 8
    for (int64_t i = begin; i < end; ++i) target[i] = results[source[i]];
  });
  return {out};
}

}  // namespace castwise::cpu
