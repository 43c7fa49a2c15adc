#include "cpu/ops/attention.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "cpu/kernels.h"
#include "cpu/ops/products.h"
#include "cpu/runtime.h"

namespace castwise::cpu {
namespace {

/// Each is [batch, head, token, width], with contiguous tokens.
bool are_valid(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  const auto is_regular = [](const at::Tensor& tensor) {
    return tensor.dim() == 4 && tensor.numel() > 0 && tensor.size(3) > 1 && tensor.stride(3) == 1;
  };
  return is_regular(query) && is_regular(key) && is_regular(value) &&
         key.sizes() == value.sizes() && query.size(0) == key.size(0) &&
         query.size(1) % key.size(1) == 0 && query.size(3) == key.size(3);
}

bool is_valid_mask(const at::Tensor& mask, const at::Tensor& query, int64_t keys) {
  return (mask.dim() == 2 || mask.dim() == 4) && mask.is_cpu() &&
         (mask.scalar_type() == at::kFloat || mask.scalar_type() == query.scalar_type()) &&
         at::is_expandable_to(mask.sizes(), {query.size(0), query.size(1), query.size(2), keys});
}

/// The matrices of all heads of a tensor. The strides of broadcast dimensions are zero.
struct Heads {
  Heads() = default;
  explicit Heads(const at::Tensor& tensor)
      : first(input_matrix(tensor)),
        batch_stride(stride_from_end(tensor, 4)),
        head_stride(stride_from_end(tensor, 3)) {}

  Matrix at(int64_t batch, int64_t head, int64_t row) const {
    return first.advanced(batch * batch_stride + head * head_stride).from(row, 0);
  }

  Matrix first;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
};

/// As many queries as the kernel takes, or fewer where the heads alone would not occupy the
/// threads.
int64_t queries_in_a_piece(int64_t heads, int64_t queries) {
  constexpr int64_t kUnit = 64;
  const int64_t threads = available_threads();
  const int64_t for_threads = heads % threads == 0 ? 1 : ceil_div(4 * threads, heads);
  return round_up(ceil_div(queries, std::max(ceil_div(queries, kMostQueries), for_threads)), kUnit);
}

}  // namespace

Results flash_attention(const Call& call) {
  const at::Tensor& query = call.args[0].toTensor();
  const at::Tensor& key = call.args[1].toTensor();
  const at::Tensor& value = call.args[2].toTensor();
  const at::Tensor mask = call.args[5].isTensor() ? call.args[5].toTensor() : at::Tensor{};
  if (!are_valid(query, key, value) || call.args[3].toDouble() != 0 ||
      (mask.defined() && !is_valid_mask(mask, query, key.size(2))) ||
      (query.size(2) > kFewQueries && onednn_support(call.dtype) == Native::kMatrixUnits)) {
    return {};
  }
  const int64_t heads = query.size(1);
  const int64_t queries = query.size(2);
  const int64_t group = heads / key.size(1);
  const at::Tensor out = at::empty_like(query);
  const at::Tensor logsumexp = at::detail::empty_strided_cpu(
      query.sizes().slice(0, 3), {queries * heads, 1, heads}, at::kFloat);

  const Attention shared{
      .precision = element_of(call.dtype),
      .keys = key.size(2),
      .width = query.size(3),
      .scale = static_cast<float>(call.args[6].isNone() ? 1 / std::sqrt(query.size(3))
                                                        : call.args[6].toDouble()),
      .causal = call.args[4].toBool()};
  const Heads of_query(query), of_key(key), of_value(value), of_out(out);
  const Heads of_mask = mask.defined() ? Heads(mask) : Heads();
  const Matrix sums{logsumexp.mutable_data_ptr(), Element::kFp32, heads, 1};

  const int64_t all_heads = query.size(0) * heads;
  const int64_t piece = queries_in_a_piece(all_heads, queries);
  const int64_t pieces = ceil_div(queries, piece);
  const int64_t cost = 2 * (std::min(piece, queries) + 8) * shared.keys * shared.width;
  parallel(all_heads * pieces, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / pieces / heads;
      const int64_t head = task / pieces % heads;
      const int64_t first = task % pieces * piece;
      Attention part = shared;
      part.queries = std::min(piece, queries - first);
      part.first_position = first;
      part.query = of_query.at(batch, head, first);
      part.key = of_key.at(batch, head / group, 0);
      part.value = of_value.at(batch, head / group, 0);
      part.mask = of_mask.at(batch, head, first);
      part.out = of_out.at(batch, head, first);
      part.logsumexp = sums.from(batch * queries + first, head);
      best_kernels().attend(part);
    }
  });
  return {out, logsumexp};
}

}  // namespace castwise::cpu
