// castwise::relative_error, the measure behind explain, tune, bench, convert and check_autocast.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <cmath>

#include "probe/statistics.h"

namespace castwise::probe {
namespace {

/// What is not finite in the reference, such as a mask, does not count.
double relative_error(at::TensorList outputs, at::TensorList reference) {
  if (outputs.size() != reference.size()) return INFINITY;
  // Widened a part at a time, so that the copies stay in the cache.
  constexpr int64_t kPart = 1 << 15;
  double deviation = 0;
  double energy = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].sizes() != reference[i].sizes()) return INFINITY;
    const auto flat = [](const at::Tensor& all) { return all.detach().to_dense().cpu().flatten(); };
    const at::Tensor all_ours = flat(outputs[i]);
    const at::Tensor all_theirs = flat(reference[i]);
    for (int64_t first = 0; first < all_ours.numel(); first += kPart) {
      const auto part_of = [&](const at::Tensor& all) {
        return all.slice(0, first, first + kPart).to(at::kDouble).resolve_neg().contiguous();
      };
      const at::Tensor ours = part_of(all_ours);
      const at::Tensor theirs = part_of(all_theirs);
      const auto* got = ours.const_data_ptr<double>();
      const auto* want = theirs.const_data_ptr<double>();
      const int64_t count = ours.numel();
#pragma omp simd reduction(+ : deviation, energy)
      for (int64_t at = 0; at < count; ++at) {
        const bool counts = std::isfinite(want[at]);
        const double difference = got[at] - want[at];
        deviation += counts ? difference * difference : 0;
        energy += counts ? want[at] * want[at] : 0;
      }
    }
  }
  return std::isfinite(deviation) ? relative_norm(deviation, energy) : INFINITY;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(castwise, library) {
  library.def("relative_error(Tensor[] outputs, Tensor[] reference) -> float", relative_error);
}

}  // namespace castwise::probe
