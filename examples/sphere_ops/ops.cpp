// Two ops on a sparse pattern, as a library for signals on a sphere might have them.
//
// The pattern is in CSR form: output point i has the neighbours cols[offsets[i]:offsets[i + 1]].
// Signals are [batch, points, channels].
#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/repeat_interleave.h>
#include <torch/library.h>

#include <cmath>

namespace {

using at::Tensor;

void check_pattern(const Tensor& offsets, const Tensor& cols, int64_t points) {
  TORCH_CHECK(offsets.dim() == 1 && offsets.numel() > 0 && offsets[0].item<int64_t>() == 0 &&
                  offsets.diff().ge(0).all().item<bool>() &&
                  offsets[-1].item<int64_t>() == cols.numel(),
              "offsets must rise from 0 to the number of neighbours");
  TORCH_CHECK(cols.ge(0).logical_and(cols.lt(points)).all().item<bool>(),
              "a neighbour lies outside the signal");
}

template <class Scalar>
void attend(const Tensor& k, const Tensor& v, const Tensor& q, const Tensor& weights,
            const Tensor& offsets, const Tensor& cols, const Tensor& out) {
  const auto keys = k.accessor<const Scalar, 3>();
  const auto values = v.accessor<const Scalar, 3>();
  const auto queries = q.accessor<const Scalar, 3>();
  const auto areas = weights.accessor<const float, 1>();
  const auto starts = offsets.accessor<const int64_t, 1>();
  const auto neighbours = cols.accessor<const int64_t, 1>();
  auto results = out.accessor<Scalar, 3>();
  const int64_t points = q.size(1);
  at::parallel_for(0, q.size(0) * points, 64, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t b = item / points;
      const int64_t i = item % points;
      std::vector<float> sums(v.size(2));
      float peak = -INFINITY;
      float total = 0;
      for (int64_t at = starts[i]; at < starts[i + 1]; ++at) {
        const int64_t j = neighbours[at];
        float score = 0;
        for (int64_t c = 0; c < q.size(2); ++c) {
          score += static_cast<float>(queries[b][i][c]) * static_cast<float>(keys[b][j][c]);
        }
        const float fade = std::exp(std::min(peak - score, 0.0F));
        peak = std::max(peak, score);
        const float share = areas[j] * std::exp(score - peak);
        total = total * fade + share;
        for (int64_t c = 0; c < v.size(2); ++c) {
          sums[c] = sums[c] * fade + share * static_cast<float>(values[b][j][c]);
        }
      }
      for (int64_t c = 0; c < v.size(2); ++c) results[b][i][c] = total > 0 ? sums[c] / total : 0;
    }
  });
}

/// Insists on one dtype for k, v and q, and on fp32 quadrature weights.
Tensor neighbourhood_attention(const Tensor& k, const Tensor& v, const Tensor& q,
                               const Tensor& weights, const Tensor& offsets, const Tensor& cols) {
  TORCH_CHECK(k.dtype() == q.dtype() && v.dtype() == q.dtype(),
              "k, v and q must have one dtype; got ", k.dtype(), ", ", v.dtype(), " and ",
              q.dtype());
  TORCH_CHECK(weights.scalar_type() == at::kFloat, "the quadrature weights must be float32");
  TORCH_CHECK(k.size(0) == q.size(0) && v.size(0) == q.size(0) && k.size(2) == q.size(2) &&
                  v.size(1) == k.size(1) && weights.numel() == k.size(1) &&
                  offsets.numel() == q.size(1) + 1,
              "the shapes do not agree");
  check_pattern(offsets, cols, k.size(1));
  Tensor out = q.new_empty({q.size(0), q.size(1), v.size(2)});
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, q.scalar_type(), "attend",
                                  [&] { attend<scalar_t>(k, v, q, weights, offsets, cols, out); });
  return out;
}

/// Convolves with a filter that has a value for each neighbour. It takes any dtypes, sums in fp32
/// and returns the signal's dtype; so without a rule, an fp32 signal stays fp32 and nothing says
/// so.
Tensor disco_contract(const Tensor& signal, const Tensor& filter, const Tensor& offsets,
                      const Tensor& cols) {
  check_pattern(offsets, cols, signal.size(1));
  const Tensor terms = signal.index_select(1, cols).to(at::kFloat).mul(filter.unsqueeze(1));
  return terms.new_zeros({signal.size(0), offsets.numel() - 1, signal.size(2)})
      .index_add_(1, at::repeat_interleave(offsets.diff()), terms)
      .to(signal.scalar_type());
}

}  // namespace

TORCH_LIBRARY(sphere_ops, library) {
  library.def(
      "neighbourhood_attention(Tensor k, Tensor v, Tensor q, Tensor weights, Tensor offsets, "
      "Tensor cols) -> Tensor");
  library.def(
      "disco_contract(Tensor signal, Tensor filter, Tensor offsets, Tensor cols) -> Tensor");
}

TORCH_LIBRARY_IMPL(sphere_ops, CPU, library) {
  library.impl("neighbourhood_attention", neighbourhood_attention);
  library.impl("disco_contract", disco_contract);
}
