// One head of attention and its backward pass on each instruction set, against fp64.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "problem.h"

namespace castwise::cpu::test {
namespace {

at::Tensor in_fp64(const Buffer& buffer, int64_t rows, int64_t cols) {
  const at::Tensor values = at::empty({rows, cols}, at::kDouble);
  for (int64_t i = 0; i < rows * cols; ++i) {
    values.mutable_data_ptr<double>()[i] = buffer.at(i / cols, i % cols);
  }
  return values;
}

TEST(Attention, BothPassesAgreeWithFp64) {
  Random random(7);
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const auto nan = [](int64_t, int64_t) { return kNan; };
  for (int round = 0; round < 60; ++round) {
    const int64_t queries = pick({1, 3, 17, 64, 131});
    const int64_t keys = pick({2, 17, 64, 65, 200});
    const int64_t width = pick({2, 9, 64, 130});
    const auto precision = static_cast<Element>(pick({0, 1}));
    const bool causal = pick({0, 1}) == 1;
    const bool masked = pick({0, 1}) == 1;
    const auto tokens = [&](int64_t count, const Fill& fill, Layout layout = Layout::kPaddedRows) {
      return Buffer(count, width, precision, layout, fill);
    };
    Buffer query = tokens(queries, gaussian(random));
    Buffer key = tokens(keys, gaussian(random));
    Buffer value = tokens(keys, gaussian(random));
    Buffer seed = tokens(queries, gaussian(random), static_cast<Layout>(pick({0, 1, 3, 4, 5})));
    Buffer mask(queries, keys, pick({0, 1}) == 1 ? precision : Element::kFp32,
                static_cast<Layout>(pick({0, 1, 4})), gaussian(random));
    const float scale = 1 / std::sqrt(static_cast<float>(width));

    const at::Tensor q = in_fp64(query, queries, width);
    const at::Tensor k = in_fp64(key, keys, width);
    const at::Tensor v = in_fp64(value, keys, width);
    at::Tensor scores = q.mm(k.t()).mul(scale).add(in_fp64(mask, queries, keys), masked ? 1 : 0);
    if (causal)
      scores = scores.masked_fill(at::ones({queries, keys}, at::kBool).triu(1), -kInfinity);
    const at::Tensor weights = scores.softmax(1);
    const at::Tensor given = in_fp64(seed, queries, width);

    for (const Kernels* kernels : runnable_kernels()) {
      Buffer out = tokens(queries, nan);
      Buffer sums(queries, 1, Element::kFp32, Layout::kPaddedRows, nan);
      Buffer of_query = tokens(queries, nan);
      Buffer of_key = tokens(keys, nan);
      Buffer of_value(keys, width, Element::kFp32, Layout::kPaddedRows, nan);
      const Attention head{
          precision,      queries,       keys,           width,
          query.matrix(), key.matrix(),  value.matrix(), masked ? mask.matrix() : Matrix{},
          out.matrix(),   sums.matrix(), scale,          causal};
      kernels->attend(head);
      kernels->attend_backward(
          {head, seed.matrix(), of_query.matrix(), of_key.matrix(), of_value.matrix()});

      const auto check = [&](const char* name, const Buffer& got, const at::Tensor& want) {
        const double size = want.norm().item<double>() + 0.01;  // A gradient may cancel to zero.
        const double epsilon = precision == Element::kBf16 ? 0x1p-7 : 0x1p-10;
        EXPECT_LE(in_fp64(got, want.size(0), width).dist(want).item<double>(), epsilon * size)
            << name << ", " << kernels->name << ", round " << round;
      };
      check("out", out, weights.mm(v));
      // The backward pass is given the rounded output, as PyTorch's is.
      const at::Tensor baselines = given.mul(in_fp64(out, queries, width)).sum(1, true);
      const at::Tensor slopes = given.mm(v.t()).sub(baselines).mul(weights).mul(scale);
      check("query", of_query, slopes.mm(k));
      check("key", of_key, slopes.t().mm(q));
      check("value", of_value, weights.t().mm(given));
    }
  }
}

}  // namespace
}  // namespace castwise::cpu::test
