// The scaler's refusals. tests/python/test_libtorch.py compares its scales with PyTorch's.
#include <castwise/grad_scaler.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <sstream>

#include "throws.h"

namespace {

using castwise::GradScaler;
using castwise::GradScalerOptions;

TEST(GradScaler, RefusesCallsOutOfOrder) {
  const at::Tensor weight = torch::ones({2}, torch::requires_grad());
  torch::optim::SGD optimizer({weight}, 1);
  GradScaler scaler;
  EXPECT_TRUE(throws("needs a step()", [&] { scaler.update(); }));
  EXPECT_TRUE(throws("has no gradients", [&] { scaler.step(optimizer); }));
  scaler.scale(weight.sum()).backward();
  scaler.unscale_(optimizer);
  EXPECT_TRUE(throws("already unscaled", [&] { scaler.unscale_(optimizer); }));
  EXPECT_TRUE(scaler.step(optimizer));
  EXPECT_TRUE(throws("already stepped", [&] { scaler.step(optimizer); }));
  EXPECT_TRUE(weight.equal(torch::zeros({2})));
  scaler.update(8);
  EXPECT_EQ(scaler.get_scale(), 8);
}

TEST(GradScaler, RefusesFp16GradientsBeforeTouchingAny) {
  const at::Tensor wide = torch::ones({1}, torch::requires_grad());
  const at::Tensor narrow = torch::ones({1}, torch::requires_grad().dtype(at::kHalf));
  torch::optim::SGD optimizer({wide, narrow}, 1);
  GradScaler scaler(GradScalerOptions().init_scale(4));
  scaler.scale(wide + narrow).backward();
  EXPECT_TRUE(throws("a gradient is fp16", [&] { scaler.step(optimizer); }));
  EXPECT_EQ(wide.grad().item<float>(), 4);
}

TEST(GradScaler, OnlyStepsWhenDisabled) {
  const at::Tensor weight = torch::ones({1}, torch::requires_grad());
  torch::optim::SGD optimizer({weight}, 1);
  GradScaler scaler(GradScalerOptions().enabled(false));
  scaler.scale(weight).backward();
  EXPECT_TRUE(scaler.step(optimizer));
  scaler.update();
  EXPECT_EQ(weight.item<float>(), 0);
  EXPECT_EQ(scaler.get_scale(), 1);
}

TEST(GradScaler, RefusesBadOptionsAndArchives) {
  EXPECT_TRUE(
      throws("growth_factor is 1", [] { GradScaler(GradScalerOptions().growth_factor(1)); }));
  EXPECT_TRUE(throws("the scale is -1", [] { GradScaler(GradScalerOptions().init_scale(-1)); }));
  std::stringstream file;
  torch::save(torch::ones({1}), file);
  GradScaler scaler;
  EXPECT_TRUE(throws("not a scaler's", [&] { torch::load(scaler, file); }));
  EXPECT_EQ(scaler.get_scale(), 65536);
}

TEST(GradScaler, ReadsTheFirstReleasesKeys) {
  torch::serialize::OutputArchive archive;
  for (const auto& [key, value] : std::map<std::string, c10::IValue>{{"scale", 128.0},
                                                                     {"growth_factor", 4.0},
                                                                     {"backoff_factor", 0.25},
                                                                     {"growth_interval", 7},
                                                                     {"_growth_tracker", 6}}) {
    archive.write(key, value);
  }
  std::stringstream file;
  archive.save_to(file);
  GradScaler scaler;
  torch::load(scaler, file);

  const at::Tensor weight = torch::ones({1}, torch::requires_grad());
  torch::optim::SGD optimizer({weight}, 1);
  scaler.scale(weight).backward();
  scaler.step(optimizer);
  scaler.update();
  EXPECT_EQ(scaler.get_scale(), 512);
}

}  // namespace
