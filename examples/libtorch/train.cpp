// Trains a classifier in fp32 and in fp16 with loss scaling, and prints its accuracy and speed.
// With the argument "stock", it runs fp16 on PyTorch's own engine too, which may take minutes.
#include <castwise/castwise.h>
#include <torch/nn/functional/loss.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <chrono>
#include <cstdio>

namespace {

constexpr int64_t kFeatures = 128;
constexpr int64_t kHidden = 512;
constexpr int64_t kClasses = 10;
constexpr int64_t kBatch = 512;
constexpr int kSteps = 150;

/// Each class is two noisy clusters, opposite each other, so no linear model can learn it.
std::pair<torch::Tensor, torch::Tensor> draw(const torch::Tensor& centres, int64_t count) {
  const torch::Tensor labels = torch::randint(kClasses, {count}, torch::kLong);
  const torch::Tensor signs = torch::randn({count, 1}).sign();
  return {centres.index_select(0, labels) * signs + torch::randn({count, kFeatures}), labels};
}

void train(const char* name, bool in_fp16) {
  torch::manual_seed(0);
  const torch::Tensor centres = 0.35 * torch::randn({kClasses, kFeatures});
  torch::nn::Sequential model(torch::nn::Linear(kFeatures, kHidden), torch::nn::ReLU(),
                              torch::nn::Linear(kHidden, kHidden), torch::nn::ReLU(),
                              torch::nn::Linear(kHidden, kClasses));
  torch::optim::AdamW optimizer(model->parameters(), 1e-3);
  castwise::GradScaler scaler(castwise::GradScalerOptions().enabled(in_fp16));

  const auto start = std::chrono::steady_clock::now();
  for (int step = 0; step < kSteps; ++step) {
    const auto [inputs, labels] = draw(centres, kBatch);
    torch::Tensor loss;
    {
      const castwise::Autocast guard(torch::kCPU, torch::kHalf, in_fp16);
      loss = torch::nn::functional::cross_entropy(model->forward(inputs), labels);
    }
    optimizer.zero_grad();
    scaler.scale(loss).backward();
    scaler.unscale_(optimizer);
    torch::nn::utils::clip_grad_norm_(model->parameters(), 1.0);
    scaler.step(optimizer);
    scaler.update();
  }
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;

  const auto [inputs, labels] = draw(centres, 10000);
  const auto accuracy = model->forward(inputs).argmax(1).eq(labels).to(torch::kFloat).mean();
  std::printf("%-14s accuracy %.4f  %7.2f ms a step  loss scale %g\n", name,
              accuracy.item<double>(), time.count() / kSteps, scaler.get_scale());
}

}  // namespace

int main(int argc, char** argv) try {
  train("fp32", false);
  train("fp16 castwise", true);
  if (argc > 1 && std::string_view(argv[1]) == "stock") {
    castwise::uninstall();
    train("fp16 stock", true);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
