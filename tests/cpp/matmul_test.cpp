// The fp32 routes against exact sums, on every instruction set that this machine has.
#include <ATen/Parallel.h>

#include "problem.h"

namespace castwise::cpu::test {
namespace {

class Matmul : public EachBuild {
 protected:
  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[random_() % options.size()];
  }

  Problem random_problem(int64_t m, int64_t n, int64_t k) {
    const Element precision = pick({Element::kBf16, Element::kFp16});
    const auto buffer = [&](int64_t rows, int64_t cols, int layouts) {
      const auto layout = static_cast<Layout>(random_() % layouts);
      return Buffer(rows, cols, pick({precision, precision, Element::kFp32}), layout,
                    gaussian(random_));
    };
    return {precision,
            m,
            n,
            k,
            buffer(m, k, 6),
            buffer(k, n, 6),
            buffer(m, n, 6),
            buffer(m, n, 4),
            pick({1.0F, 1.0F, -0.75F}),
            pick({0.0F, 1.0F, 2.5F})};
  }

  /// One rounding of the result, and at most k roundings of fp32 sums.
  void expect_exact_but_for_rounding(Problem& problem) {
    Kernels in_fp32 = kernels();
    in_fp32.int16_route = nullptr;
    problem.run(in_fp32);
    const double unit = problem.precision == Element::kBf16 ? 0x1p-8 : 0x1p-11;
    const std::vector<Exact> sums = problem.exact();
    for (int64_t i = 0; i < problem.m * problem.n; ++i) {
      const auto [want, magnitude] = sums[i];
      const float got = problem.out.at(i / problem.n, i % problem.n);
      const double tolerance = unit * std::abs(want) + 0x1p-25 +
                               static_cast<double>(problem.k + 3) * 0x1p-24 * magnitude;
      const bool agrees = std::isfinite(want)
                              ? std::abs(got - want) <= tolerance
                              : got == want || (std::isnan(got) && std::isnan(want));
      const bool is_rounded = std::isnan(got) || got == rounded(got, problem.precision);
      ASSERT_TRUE(agrees && is_rounded) << got << " for " << want << " at " << i << " of "
                                        << problem.m << " x " << problem.n << " x " << problem.k;
    }
  }
};

TEST_P(Matmul, AgreesWithExactSumsInEveryLayout) {
  const auto size = [&] { return pick<int64_t>({1, 2, 3, 5, 6, 7, 16, 17, 31, 48, 49, 67, 131}); };
  for (int trial = 0; trial < 600 && !HasFailure(); ++trial) {
    const int64_t m = size();
    const int64_t n = size();
    Problem problem = random_problem(m, n, size());
    expect_exact_but_for_rounding(problem);
  }
}

TEST_P(Matmul, AgreesAcrossChunks) {
  const int64_t shapes[][3]{{1061, 601, 9}, {9, 2111, 1031}, {53, 67, 2311}, {1, 7001, 37},
                            {6, 2503, 41},  {3001, 1, 257},  {1, 1, 20011}};
  for (const auto& [m, n, k] : shapes) {
    for (int trial = 0; trial < 4; ++trial) {
      Problem problem = random_problem(m, n, k);
      expect_exact_but_for_rounding(problem);
    }
  }
}

TEST_P(Matmul, PutsInfinitiesAndNanWhereFp32Would) {
  for (int trial = 0; trial < 100; ++trial) {
    Problem problem = random_problem(pick<int64_t>({1, 5, 50}), 35, 43);
    for (Buffer* buffer : {&problem.a, &problem.b, &problem.addend}) {
      buffer->set(0, static_cast<int64_t>(random_() % 35), pick({kInfinity, -kInfinity, kNan}));
    }
    expect_exact_but_for_rounding(problem);
  }
}

TEST_P(Matmul, WritesNothingBetweenTheOutputs) {
  for (const Layout layout : {Layout::kPaddedRows, Layout::kScattered}) {
    const auto one = [](int64_t, int64_t) { return 1.0F; };
    Problem problem = plain_problem(Element::kBf16, 19, 21, 1, one, one);
    problem.out = Buffer(19, 21, Element::kBf16, layout, gaussian(random_));
    problem.run(kernels());
    EXPECT_EQ(problem.out.bytes(), Buffer(19, 21, Element::kBf16, layout, one).bytes());
  }
}

TEST_P(Matmul, RoundsFp32OperandsAsACastDoes) {
  // Every upper half, with the lower halves that decide a tie in either type.
  constexpr uint32_t kLowerHalves[]{0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001};
  constexpr int64_t kCount = 8 << 16;
  const auto value = [&](int64_t, int64_t i) {
    return std::bit_cast<float>(static_cast<uint32_t>(i / 8) << 16 | kLowerHalves[i % 8]);
  };
  for (const Element precision : {Element::kBf16, Element::kFp16}) {
    const auto one = [](int64_t, int64_t) { return 1.0F; };
    Problem problem = plain_problem(precision, 1, kCount, 1, one, one);
    problem.b = Buffer(1, kCount, Element::kFp32, Layout::kRows, value);
    problem.run(kernels());
    for (int64_t i = 0; i < kCount; ++i) {
      const float want = rounded(value(0, i), precision);
      const float got = problem.out.at(0, i);
      ASSERT_TRUE(got == want || (std::isnan(got) && std::isnan(want))) << value(0, i);
    }
  }
}

TEST_P(Matmul, GivesTheSameBitsOnAnyNumberOfThreads) {
  const int threads = at::get_num_threads();
  const int64_t shapes[][3]{{150, 200, 300}, {70, 64, 1500}, {3, 1000, 500}, {1100, 600, 64}};
  for (const auto& [m, n, k] : shapes) {
    for (const Layout layout : {Layout::kRows, Layout::kColumns}) {
      Problem problem =
          plain_problem(Element::kBf16, m, n, k, gaussian(random_), gaussian(random_), layout);
      std::vector<std::vector<uint8_t>> results;
      for (const int count : {1, 2, 7}) {
        at::set_num_threads(count);
        problem.run(kernels());
        results.push_back(problem.out.bytes());
      }
      EXPECT_TRUE(results[0] == results[1] && results[0] == results[2]) << m << " x " << n;
    }
  }
  at::set_num_threads(threads);
}

INSTANTIATE_TEST_SUITE_P(Builds, Matmul,
                         testing::ValuesIn(runnable_kernels().begin(), runnable_kernels().end()),
                         build_name);

}  // namespace
}  // namespace castwise::cpu::test
