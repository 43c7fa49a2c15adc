// What one pass over a tensor learns. No activation is kept: a sketch stands in for its values.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace castwise::probe {

/// Counts of nonzero finite values, by their biased fp32 exponent.
using Binades = std::array<int64_t, 256>;

struct Statistics {
  /// Signed sums of every 64th value. The distance of two sketches estimates that of their tensors
  /// without bias, to about 10%, and no value can hide from it.
  using Sketch = std::array<double, 64>;

  /// Takes in a tensor's values. A `reference` has the same shape, and adds to `deviation`.
  void add(const at::Tensor& tensor, const at::Tensor& reference = {}, Binades* binades = nullptr);

  /// These are relative to the 2-norm of the reference, and leave out what is not finite.
  double error_against_reference() const;
  double estimated_error_against(const Statistics& reference) const;

  int64_t count = 0;
  int64_t infinities = 0;
  int64_t nans = 0;
  /// The largest finite magnitude, but for masks.
  float peak = 0;
  double energy = 0;
  Sketch sketch{};

  int64_t reference_infinities = 0;
  int64_t reference_nans = 0;
  float reference_peak = 0;
  double reference_energy = 0;
  double deviation = 0;
};

/// From two sums of squares. Any error in what should be zero counts as 1.
double relative_norm(double squared_error, double energy);

/// Whether the values are plain numbers that `Statistics` can read.
bool is_measurable(const at::Tensor& tensor);

}  // namespace castwise::probe
