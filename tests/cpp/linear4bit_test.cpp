#include <castwise/autocast.h>
#include <castwise/linear4bit.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/serialize.h>

#include <sstream>

#include "throws.h"

namespace {

using castwise::Linear4bit;
using castwise::Linear4bitOptions;

TEST(Linear4bit, MultipliesByItsWeightAndTrains) {
  torch::manual_seed(0);
  Linear4bit layer(Linear4bitOptions(96, 33).quant_type("nf4"));
  const at::Tensor dense = torch::randn({33, 96});
  layer->quantize(dense);
  EXPECT_LT((layer->dequantize() - dense).norm().item<float>(), 0.12 * dense.norm().item<float>());

  const at::Tensor input = torch::randn({5, 96}, torch::requires_grad());
  const at::Tensor output = layer(input);
  EXPECT_TRUE(output.allclose(at::linear(input, layer->dequantize(), layer->bias), 1e-4, 1e-4));
  output.sum().backward();
  EXPECT_TRUE(input.grad()[0].allclose(layer->dequantize().sum(0), 1e-4, 1e-4));
  EXPECT_TRUE(layer->bias.grad().equal(torch::full({33}, 5.0)));
}

TEST(Linear4bit, AGivenComputeDtypeWinsOverTheRegion) {
  const castwise::Autocast guard(torch::kCPU, torch::kHalf);
  EXPECT_EQ(Linear4bit(8, 8)(torch::ones({8})).scalar_type(), at::kHalf);
  Linear4bit layer(Linear4bitOptions(8, 8).compute_dtype(at::kBFloat16).bias(false));
  EXPECT_EQ(layer(torch::ones({8})).scalar_type(), at::kBFloat16);
}

TEST(Linear4bit, KeepsItsWeightThroughToCloneAndSave) {
  Linear4bit layer(
      Linear4bitOptions(40, 7).quant_type("nf4").blocksize(32).compress_statistics(false));
  const at::Tensor dense = layer->dequantize();
  torch::nn::Sequential model(layer);
  model->to(at::kHalf);
  model->to(at::kCPU, at::kBFloat16);
  EXPECT_EQ(layer->bias.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(layer->clone()->as<Linear4bit>()->dequantize().equal(dense));

  std::stringstream file;
  torch::save(model, file);
  Linear4bit loaded(40, 7);
  torch::nn::Sequential other(loaded);
  torch::load(other, file);
  EXPECT_TRUE(loaded->dequantize().equal(dense));
  EXPECT_TRUE(loaded->bias.equal(layer->bias.to(at::kFloat)));
}

TEST(Linear4bit, IsLeftAsItWasByBadInput) {
  Linear4bit layer(8, 4);
  const at::Tensor dense = layer->dequantize();
  std::stringstream file;
  torch::save(Linear4bit(4, 8), file);
  EXPECT_TRUE(throws("has shape [8, 4]", [&] { torch::load(layer, file); }));
  EXPECT_TRUE(throws("must be [4, 8]", [&] { layer->quantize(torch::ones({8, 4})); }));
  EXPECT_TRUE(throws("inf or NaN", [&] { layer->quantize(torch::ones({4, 8}) / 0); }));
  EXPECT_TRUE(layer->dequantize().equal(dense));
}

}  // namespace
