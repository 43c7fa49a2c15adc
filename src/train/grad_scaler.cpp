// The scale lives on the host: without fused optimizers, every step waits for the device anyway.
#include "castwise/grad_scaler.h"

#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/full.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace castwise {
namespace {

template <class Number>
at::Tensor scalar(Number value, at::Device device = at::kCPU) {
  return at::full({}, value, at::TensorOptions(device).dtype<Number>());
}

void check_scale(double scale) {
  TORCH_CHECK_VALUE(scale >= 0 && scale <= std::numeric_limits<float>::max(),
                    "castwise::GradScaler: the scale is ", scale,
                    "; it must be finite in float32, and not negative");
}

GradScalerOptions checked(const GradScalerOptions& options) {
  check_scale(options.init_scale());
  TORCH_CHECK_VALUE(options.growth_factor() > 1, "castwise::GradScaler: growth_factor is ",
                    options.growth_factor(), "; it must be above 1");
  TORCH_CHECK_VALUE(options.backoff_factor() > 0 && options.backoff_factor() < 1,
                    "castwise::GradScaler: backoff_factor is ", options.backoff_factor(),
                    "; it must be between 0 and 1");
  TORCH_CHECK_VALUE(options.growth_interval() > 0, "castwise::GradScaler: growth_interval is ",
                    options.growth_interval(), "; it must be positive");
  return options;
}

/// The dense values of every gradient, in groups that one kernel can take.
std::vector<std::vector<at::Tensor>> gradients_of(torch::optim::Optimizer& optimizer) {
  std::map<std::tuple<c10::DeviceType, c10::DeviceIndex, at::ScalarType>, size_t> places;
  std::vector<std::vector<at::Tensor>> groups;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const at::Tensor& gradient = parameter.grad();
      if (!gradient.defined()) continue;
      TORCH_CHECK_VALUE(gradient.scalar_type() != at::kHalf,
                        "castwise::GradScaler: a gradient is fp16, in which unscaling would "
                        "underflow. Keep the parameters in fp32, and run the model in a region");
      const at::Device device = gradient.device();
      const auto [place, is_new] = places.try_emplace(
          {device.type(), device.index(), gradient.scalar_type()}, groups.size());
      if (is_new) groups.emplace_back();
      groups[place->second].push_back(gradient.is_sparse() ? gradient._values() : gradient);
    }
  }
  return groups;
}

}  // namespace

GradScaler::GradScaler(const GradScalerOptions& options)
    : options_(checked(options)), scale_(static_cast<float>(options.init_scale())) {}

at::Tensor GradScaler::scale(const at::Tensor& loss) const {
  return options_.enabled() ? loss.mul(scalar(scale_, loss.device())) : loss;
}

// NOLINTNEXTLINE(readability-identifier-naming)
void GradScaler::unscale_(torch::optim::Optimizer& optimizer) {
  if (!options_.enabled()) return;
  TORCH_CHECK(!unscaled_.contains(&optimizer),
              "castwise::GradScaler: this optimizer's gradients are already unscaled; call "
              "update() at the end of each iteration");
  const at::NoGradGuard no_grad;
  const auto groups = gradients_of(optimizer);
  TORCH_CHECK(!groups.empty(),
              "castwise::GradScaler: the optimizer has no gradients; call scale(loss).backward()");
  const auto inverse = static_cast<float>(1 / static_cast<double>(scale_));
  std::vector<at::Tensor> overflows;
  for (const std::vector<at::Tensor>& group : groups) {
    overflows.push_back(scalar(0.0F, group[0].device()));
    at::_amp_foreach_non_finite_check_and_unscale_(group, overflows.back(),
                                                   scalar(inverse, group[0].device()));
  }
  unscaled_[&optimizer] = {.finite = std::ranges::none_of(overflows, &at::Tensor::is_nonzero),
                           .stepped = false};
}

bool GradScaler::step(torch::optim::Optimizer& optimizer) {
  if (options_.enabled()) {
    if (!unscaled_.contains(&optimizer)) unscale_(optimizer);
    Progress& progress = unscaled_[&optimizer];
    TORCH_CHECK(!progress.stepped,
                "castwise::GradScaler: this optimizer has already stepped; call update() at the "
                "end of each iteration");
    progress.stepped = true;
    if (!progress.finite) return false;
  }
  optimizer.step();
  return true;
}

void GradScaler::update(std::optional<double> new_scale) {
  if (!options_.enabled()) return;
  if (new_scale) {
    check_scale(*new_scale);
    scale_ = static_cast<float>(*new_scale);
  } else {
    TORCH_CHECK(!unscaled_.empty(), "castwise::GradScaler: update() needs a step() before it");
    const bool finite =
        std::ranges::all_of(unscaled_, [](const auto& item) { return item.second.finite; });
    at::Tensor scale = scalar(scale_);
    at::Tensor good_steps = scalar(good_steps_);
    at::_amp_update_scale_(scale, good_steps, scalar(finite ? 0.0F : 1.0F),
                           options_.growth_factor(), options_.backoff_factor(),
                           options_.growth_interval());
    scale_ = scale.item<float>();
    good_steps_ = good_steps.item<int32_t>();
  }
  unscaled_.clear();
}

void GradScaler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("scale", c10::IValue(double{scale_}));
  archive.write("growth_factor", c10::IValue(options_.growth_factor()));
  archive.write("backoff_factor", c10::IValue(options_.backoff_factor()));
  archive.write("growth_interval", c10::IValue(options_.growth_interval()));
  archive.write("_growth_tracker", c10::IValue(int64_t{good_steps_}));
}

void GradScaler::load(torch::serialize::InputArchive& archive) {
  const auto read = [&](const char* name, bool (c10::IValue::*has_type)() const) {
    c10::IValue value;
    TORCH_CHECK_VALUE(archive.try_read(name, value) && (value.*has_type)(),
                      "castwise::GradScaler: the archive is not a scaler's: it has no number \"",
                      name, '"');
    return value;
  };
  GradScaler loaded(GradScalerOptions(options_)
                        .init_scale(read("scale", &c10::IValue::isDouble).toDouble())
                        .growth_factor(read("growth_factor", &c10::IValue::isDouble).toDouble())
                        .backoff_factor(read("backoff_factor", &c10::IValue::isDouble).toDouble())
                        .growth_interval(read("growth_interval", &c10::IValue::isInt).toInt()));
  loaded.good_steps_ = static_cast<int32_t>(read("_growth_tracker", &c10::IValue::isInt).toInt());
  *this = std::move(loaded);
}

}  // namespace castwise
