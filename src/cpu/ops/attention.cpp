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

  Matrix at(int64_t batch, int64_t head) const {
    return first.advanced(batch * batch_stride + head * head_stride);
  }

  Matrix first;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
};

/// The arguments that both passes have.
struct Operands {
  /// `options` are dropout_p, is_causal, attn_mask and scale.
  Operands(std::span<const c10::IValue> tensors, std::span<const c10::IValue> options)
      : query(tensors[0].toTensor()),
        key(tensors[1].toTensor()),
        value(tensors[2].toTensor()),
        mask(options[2].isTensor() ? options[2].toTensor() : at::Tensor{}),
        dropout(options[0].toDouble()),
        causal(options[1].toBool()),
        scale(options[3].toOptional<double>()) {}

  bool is_valid() const {
    return are_valid(query, key, value) && dropout == 0 &&
           (!mask.defined() || is_valid_mask(mask, query, key.size(2)));
  }

  /// A function from a batch and a head to their Attention.
  auto heads(const at::Tensor& out, const at::Tensor& logsumexp) const {
    const Attention shared{
        .precision = element_of(query.scalar_type()),
        .queries = query.size(2),
        .keys = key.size(2),
        .width = query.size(3),
        .scale = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3)))),
        .causal = causal};
    return [shared, group = query.size(1) / key.size(1), queries = Heads(query), keys = Heads(key),
            values = Heads(value), masks = mask.defined() ? Heads(mask) : Heads(),
            outs = Heads(out), sums = Heads(logsumexp.unsqueeze(3))](int64_t batch, int64_t head) {
      Attention own = shared;
      own.query = queries.at(batch, head);
      own.key = keys.at(batch, head / group);
      own.value = values.at(batch, head / group);
      own.mask = masks.at(batch, head);
      own.out = outs.at(batch, head);
      own.logsumexp = sums.at(batch, head);
      return own;
    };
  }

  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  at::Tensor mask;
  double dropout;
  bool causal;
  std::optional<double> scale;
};

/// PyTorch's gradients have the heads of a token side by side.
at::Tensor empty_gradient(const at::Tensor& like, int64_t heads, at::ScalarType dtype) {
  const int64_t tokens = like.size(2);
  const int64_t width = like.size(3);
  return at::detail::empty_strided_cpu({like.size(0), heads, tokens, width},
                                       {tokens * heads * width, width, heads * width, 1}, dtype);
}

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
  const Operands operands(call.args, call.args.subspan(3));
  const at::Tensor& query = operands.query;
  if (!operands.is_valid() ||
      (query.size(2) > kFewQueries && onednn_support(call.dtype) == Native::kMatrixUnits)) {
    return {};
  }
  const int64_t heads = query.size(1);
  const int64_t queries = query.size(2);
  const at::Tensor out = at::empty_like(query);
  const at::Tensor logsumexp = at::detail::empty_strided_cpu(
      query.sizes().slice(0, 3), {queries * heads, 1, heads}, at::kFloat);
  const auto head_at = operands.heads(out, logsumexp);

  const int64_t all_heads = query.size(0) * heads;
  const int64_t piece = queries_in_a_piece(all_heads, queries);
  const int64_t pieces = ceil_div(queries, piece);
  const int64_t cost = 2 * (std::min(piece, queries) + 8) * operands.key.size(2) * query.size(3);
  parallel(all_heads * pieces, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      Attention part = head_at(task / pieces / heads, task / pieces % heads);
      part.first_position = task % pieces * piece;
      part.queries = std::min(piece, queries - part.first_position);
      for (Matrix* rows : {&part.query, &part.mask, &part.out, &part.logsumexp}) {
        *rows = rows->from(part.first_position, 0);
      }
      best_kernels().attend(part);
    }
  });
  return {out, logsumexp};
}

Results flash_attention_backward(const Call& call) {
  const Operands operands(call.args.subspan(1), call.args.subspan(6));
  const at::Tensor& query = operands.query;
  const at::Tensor& key = operands.key;
  const at::Tensor& gradient = call.args[0].toTensor();
  const at::Tensor& out = call.args[4].toTensor();
  const at::Tensor& logsumexp = call.args[5].toTensor();
  if (!operands.is_valid() || gradient.sizes() != query.sizes() || out.sizes() != query.sizes() ||
      !logsumexp.is_cpu() || logsumexp.scalar_type() != at::kFloat ||
      logsumexp.sizes() != query.sizes().slice(0, 3) ||
      onednn_support(call.dtype) == Native::kMatrixUnits) {
    return {};
  }
  // Heads that share their keys each get gradients of their own, which are summed in fp32.
  const int64_t heads = query.size(1);
  const bool shares_keys = heads != key.size(1);
  const at::ScalarType key_dtype = shares_keys ? at::kFloat : call.dtype;
  Results results{empty_gradient(query, heads, call.dtype), empty_gradient(key, heads, key_dtype),
                  empty_gradient(key, heads, key_dtype)};
  const std::array gradients{Heads(gradient), Heads(results[0]), Heads(results[1]),
                             Heads(results[2])};
  const auto head_at = operands.heads(out, logsumexp);
  const int64_t cost = 5 * (query.size(2) + 8) * key.size(2) * query.size(3);
  parallel(query.size(0) * heads, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const auto own = [&](size_t index) {
        return gradients[index].at(task / heads, task % heads);
      };
      best_kernels().attend_backward(
          {head_at(task / heads, task % heads), own(0), own(1), own(2), own(3)});
    }
  });
  for (size_t i = 1; shares_keys && i < results.size(); ++i) {
    results[i] =
        empty_gradient(key, key.size(1), call.dtype)
            .copy_(
                results[i].transpose(1, 2).unflatten(2, {key.size(1), -1}).sum(3).transpose(1, 2));
  }
  return results;
}

}  // namespace castwise::cpu
