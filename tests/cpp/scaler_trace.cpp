// Reads two gradients a step from its arguments, for a dense and a sparse parameter with an
// optimizer each. Prints the steps taken, the scale and the parameters after each.
#include <castwise/grad_scaler.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <cstdio>
#include <sstream>

int main(int argc, char** argv) try {
  const torch::Tensor dense = torch::zeros({1}, torch::requires_grad());
  const torch::Tensor table = torch::zeros({2, 1}, torch::requires_grad());
  torch::optim::SGD first({dense}, 0.5);
  torch::optim::SGD second({table}, 0.25);
  castwise::GradScaler scaler(
      castwise::GradScalerOptions().init_scale(1e36).growth_factor(3).growth_interval(3));

  for (int at = 1; at + 1 < argc; at += 2) {
    first.zero_grad();
    second.zero_grad();
    const torch::Tensor rows = at::embedding(table, torch::ones({2}, at::kLong), -1, false, true);
    scaler.scale(dense.sum() * std::stod(argv[at]) + rows.sum() * std::stod(argv[at + 1]))
        .backward();
    scaler.unscale_(first);
    dense.grad().clamp_(-1, 1);
    const bool took_first = scaler.step(first);
    const bool took_second = scaler.step(second);
    scaler.update();
    std::printf("%d %d %a %a %a\n", took_first, took_second, scaler.get_scale(),
                dense.item<double>(), table.sum().item<double>());

    std::stringstream file;
    torch::save(scaler, file);
    scaler = castwise::GradScaler();
    torch::load(scaler, file);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
