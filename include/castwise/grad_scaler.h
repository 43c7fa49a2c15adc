#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <map>
#include <optional>

#include "castwise/export.h"

namespace castwise {

/// The arguments and defaults of torch.amp.GradScaler.
struct GradScalerOptions {
  TORCH_ARG(double, init_scale) = 65536;
  TORCH_ARG(double, growth_factor) = 2;
  TORCH_ARG(double, backoff_factor) = 0.5;
  TORCH_ARG(int64_t, growth_interval) = 2000;
  /// A disabled scaler only steps its optimizers, so one loop serves fp32 and bf16 too.
  TORCH_ARG(bool, enabled) = true;
};

/// Loss scaling for fp16, with the scales and skipped steps of torch.amp.GradScaler:
///
///     scaler.scale(loss).backward();
///     scaler.step(optimizer);
///     scaler.update();
///
/// A call out of order throws c10::Error, and a bad value c10::ValueError; neither changes
/// anything.
class CASTWISE_API GradScaler {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const;

  /// Divides the optimizer's gradients by the scale, so that they can be clipped before `step`.
  void unscale_(torch::optim::Optimizer& optimizer);  // NOLINT(readability-identifier-naming)

  /// Unscales, unless that is done, and steps if every gradient is finite. Returns whether it did.
  bool step(torch::optim::Optimizer& optimizer);

  /// Ends an iteration, after every optimizer's `step`.
  void update(std::optional<double> new_scale = std::nullopt);

  double get_scale() const { return options_.enabled() ? scale_ : 1; }

  /// The keys are those of torch.amp.GradScaler's state dict. `enabled` is not among them.
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  struct Progress {
    bool finite;
    bool stepped;
  };

  GradScalerOptions options_;
  float scale_;
  int32_t good_steps_ = 0;
  std::map<const torch::optim::Optimizer*, Progress> unscaled_;
};

/// For torch::save and torch::load.
inline torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                   const GradScaler& scaler) {
  scaler.save(archive);
  return archive;
}

inline torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                  GradScaler& scaler) {
  scaler.load(archive);
  return archive;
}

}  // namespace castwise
