// 4-bit operands on each instruction set, against the format's scalar definition.
#include <algorithm>

#include "format/codebook.h"
#include "problem.h"

namespace castwise::cpu::test {
namespace {

/// Its buffers have their exact sizes, so that a sanitizer sees a read past the end.
struct RandomWeight {
  RandomWeight(int64_t elements, int block_shift, bool nested, Random& random)
      : packed(ceil_div(elements, 2)),
        codes(ceil_div(elements, int64_t{1} << block_shift)),
        absmax(nested ? ceil_div(std::ssize(codes), format::kNestedBlock) : codes.size()),
        nested_values(format::kNestedCodes) {
    for (auto* bytes : {&packed, &codes}) {
      std::ranges::generate(*bytes, [&] { return static_cast<uint8_t>(random()); });
    }
    for (auto* floats : {&absmax, &nested_values}) {
      std::ranges::generate(*floats, [&] { return std::uniform_real_distribution(0.5F)(random); });
    }
    coded = {packed.data(),
             format::Codebook::find("nf4")->values().data(),
             block_shift,
             absmax.data(),
             nested ? codes.data() : nullptr,
             nested_values.data(),
             0.25F};
  }

  std::vector<uint8_t> packed, codes;
  std::vector<float> absmax, nested_values;
  format::Coded coded;
};

TEST(FourBit, ProductsAgreeWithFp64) {
  Random random(5);
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  for (int round = 0; round < 150; ++round) {
    const int64_t m = pick({1, 2, 3, 5, 6, 7, 8, 13, 16, 17, 60});
    const int64_t n = pick({1, 3, 16, 37, 130});
    const int64_t k = pick({1, 7, 32, 96, 128, 333, 1600});
    const auto precision = static_cast<Element>(pick({0, 1, 2}));
    const bool by_columns = pick({0, 1, 1}) == 1;
    RandomWeight weight(n * k, static_cast<int>(pick({5, 6, 6, 9})), pick({0, 1}) == 1, random);
    const Matrix b{&weight.coded, Element::kFourBit, by_columns ? 1 : n, by_columns ? k : 1};
    Buffer a(m, k, Element::kFp32, Layout::kPaddedRows, gaussian(random));
    const auto exact = [&](float value) -> double {
      return precision == Element::kFp32 ? value : rounded(value, precision);
    };

    for (const Kernels* kernels : runnable_kernels()) {
      Buffer out(m, n, Element::kFp32, Layout::kRows, [](int64_t, int64_t) { return kNan; });
      matmul({precision, m, n, k, a.matrix(), b, {}, out.matrix()}, {}, *kernels);
      double error = 0;
      double size = 0;
      double terms = 0;
      for (int64_t i = 0; i < m * n; ++i) {
        double sum = 0;
        for (int64_t at = 0; at < k; ++at) {
          const double term =
              exact(a.at(i / n, at)) * exact(weight.coded.at(b.from(at, i % n).origin));
          sum += term;
          terms += term * term;
        }
        error += std::pow(out.at(i / n, i % n) - sum, 2);
        size += sum * sum;
      }
      const double unit = std::array{0x1p-8, 0x1p-11, 0x1p-24}[static_cast<int>(precision)];
      ASSERT_LE(std::sqrt(error), unit * std::sqrt(size) + 0x1p-20 * std::sqrt(terms))
          << kernels->name << ", round " << round;
    }
  }
}

TEST(FourBit, EachWeightIsRoundedAsByACast) {
  Random random(6);
  constexpr int64_t kCols = 48;
  constexpr int64_t kDepth = 32;
  RandomWeight weight(kCols * kDepth, 5, false, random);
  // Times the code of 1, these are ties in both directions, and the ends of the range.
  std::ranges::copy(std::array{0x1.01p0F, 0x1.03p0F, 0x1.ffp0F, 0x1.002p0F, 3e38F, 1e-30F, 0.0F},
                    weight.absmax.begin());
  for (int64_t col = 0; col < kCols; ++col) weight.packed[col * kDepth / 2] = 0xF0;
  const Matrix b{&weight.coded, Element::kFourBit, 1, kDepth};
  for (const Kernels* kernels : runnable_kernels()) {
    for (const Element precision : {Element::kBf16, Element::kFp16}) {
      weight.absmax[4] = precision == Element::kBf16 ? 3e38F : 65000;
      for (int64_t at = 0; at < kDepth; ++at) {
        Buffer a(1, kDepth, precision, Layout::kRows, [&](int64_t, int64_t i) { return i == at; });
        Buffer out(1, kCols, precision, Layout::kRows, [](int64_t, int64_t) { return kNan; });
        matmul({precision, 1, kCols, kDepth, a.matrix(), b, {}, out.matrix()}, {}, *kernels);
        for (int64_t col = 0; col < kCols; ++col) {
          ASSERT_EQ(out.at(0, col), rounded(weight.coded.at(col * kDepth + at), precision))
              << kernels->name << ", element " << at << " of column " << col;
        }
      }
    }
  }
}

}  // namespace
}  // namespace castwise::cpu::test
