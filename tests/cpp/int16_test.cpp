// The int16 route's contract, on inputs that are built to break it.
#include <algorithm>

#include "cpu/report.h"
#include "problem.h"

namespace castwise::cpu::test {
namespace {

constexpr Element kBf16 = Element::kBf16;

class Int16 : public EachBuild {
 protected:
  void SetUp() override {
    if (kernels().int16_route == nullptr) GTEST_SKIP() << "this build has no int16 route";
  }

  float uniform(float low, float high) {
    return std::uniform_real_distribution<float>(low, high)(random_);
  }

  /// Returns the share of the work that was redone in fp32.
  double run(Problem& problem) {
    const Int16Work before = int16_work();
    problem.run(kernels());
    const Int16Work after = int16_work();
    EXPECT_GT(after.tried, before.tried);
    return static_cast<double>(after.redone_in_fp32 - before.redone_in_fp32) /
           static_cast<double>(after.tried - before.tried);
  }

  /// In every row and column, the error is within 1.25 times that of rounding values of that size
  /// to bf16, or of the fp32 route where that is larger. Infinities and NaN are the fp32 route's.
  double expect_contract(Problem& problem) {
    Kernels in_fp32 = kernels();
    in_fp32.int16_route = nullptr;
    problem.run(in_fp32);
    const Buffer reference = problem.out;
    const double redone = run(problem);

    struct Line {
      double ours = 0, fp32 = 0, rounding = 0;
    };
    std::vector<Line> lines(problem.m + problem.n);
    const std::vector<Exact> sums = problem.exact();
    for (int64_t i = 0; i < problem.m * problem.n; ++i) {
      const int64_t row = i / problem.n;
      const int64_t col = i % problem.n;
      const double got = problem.out.at(row, col);
      const double theirs = reference.at(row, col);
      if (!std::isfinite(theirs) || !std::isfinite(got)) {
        EXPECT_TRUE(got == theirs || (std::isnan(got) && std::isnan(theirs))) << row << ' ' << col;
        continue;
      }
      const double want = sums[i].value;
      const double spacing = want == 0 ? 0 : std::ldexp(1.0, std::ilogb(want) - 7);
      for (Line* line : {&lines[row], &lines[problem.m + col]}) {
        line->ours += (got - want) * (got - want);
        line->fp32 += (theirs - want) * (theirs - want);
        line->rounding += spacing * spacing / 12;
      }
    }
    double worst = 0;
    for (const Line& line : lines) {
      if (line.ours > 0) worst = std::max(worst, line.ours / std::max(line.fp32, line.rounding));
    }
    EXPECT_LE(std::sqrt(worst), 1.25);
    return redone;
  }

  void expect_exact(Problem& problem) {
    run(problem);
    const std::vector<Exact> sums = problem.exact();
    for (int64_t i = 0; i < problem.m * problem.n; ++i) {
      ASSERT_EQ(problem.out.at(i / problem.n, i % problem.n),
                rounded(static_cast<float>(sums[i].value), kBf16));
    }
  }

  /// Gaussian lines with random flaws. `scales` are shared with the other operand, inverted.
  Fill hostile(const std::vector<float>& scales, bool inverted) {
    const uint32_t flaws = random_() & random_();
    const float whole = std::pow(10.0F, flaws & 1 ? uniform(-25, 25) : 0);
    const float outlier = std::pow(10.0F, uniform(0.5, 4));
    const auto odd_line = static_cast<int64_t>(random_() % 64);
    return [=, this](int64_t line, int64_t at) {
      float value = gaussian(random_)(0, 0);
      if (flaws & 2) value = std::exp(3 * value);  // Like a softmax.
      if (flaws & 4) value += 30;
      if (flaws & 8 && uniform(0, 1) < 0.9) value = 0;
      if (flaws & 16 && at % 97 == 5) value *= inverted ? 0 : outlier;
      if (flaws & 32 && line == odd_line) value = at % 128 == 0 ? 1 : 2e-5F;
      if (flaws & 64) value *= std::pow(10.0F, static_cast<float>(line % 9 - 4));
      if (flaws & 128 && line == odd_line && at == 7) value = outlier > 100 ? kNan : kInfinity;
      return whole * (inverted ? value / scales[at] : value * scales[at]);
    };
  }
};

TEST_P(Int16, KeepsAllOfAGaussianProduct) {
  const int64_t shapes[][3]{{97, 131, 259}, {24, 2111, 1031}, {1061, 601, 49}, {300, 100, 77}};
  for (const auto& [m, n, k] : shapes) {
    for (const Layout layout : {Layout::kRows, Layout::kColumns, Layout::kScattered}) {
      Problem problem = plain_problem(kBf16, m, n, k, gaussian(random_), gaussian(random_), layout);
      EXPECT_EQ(expect_contract(problem), 0);
    }
  }
}

TEST_P(Int16, KeepsItsContractOnHostileInputs) {
  int partly_redone = 0;
  for (int trial = 0; trial < 300 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const auto k = static_cast<int64_t>(200 + random_() % 300);
    const float decades = trial % 3 == 0 ? uniform(0, 2) : 0;
    std::vector<float> scales(k);
    for (float& scale : scales) scale = std::pow(10.0F, uniform(-1, 1) * decades);
    const Fill a = hostile(scales, trial % 2 == 0);
    const Fill b = hostile(scales, trial % 2 != 0);
    Problem problem =
        plain_problem(kBf16, 100, 110, k, a, [&](int64_t at, int64_t col) { return b(col, at); });
    const double redone = expect_contract(problem);
    partly_redone += static_cast<int>(redone > 0 && redone < 1);
  }
  EXPECT_GT(partly_redone, 10);
}

TEST_P(Int16, KeepsItsContractWhenTheAddendCancelsTheProduct) {
  Problem problem = plain_problem(kBf16, 100, 110, 300, gaussian(random_), gaussian(random_));
  problem.run(kernels());
  problem.addend = problem.out;
  for (int64_t i = 0; i < 90 * problem.n; ++i) problem.addend.set(i / problem.n, i % problem.n, 1);
  problem.beta = -1;
  EXPECT_NEAR(expect_contract(problem), 0.1, 1e-9);
}

TEST_P(Int16, SelectsExactlyWithOneHotLines) {
  const auto one_hot = [](int64_t row, int64_t col) { return row == col ? 1.0F : 0.0F; };
  Problem right = plain_problem(kBf16, 100, 200, 200, gaussian(random_), one_hot);
  Problem left = plain_problem(kBf16, 200, 100, 200, one_hot, gaussian(random_));
  expect_exact(right);
  expect_exact(left);
}

TEST_P(Int16, MultipliesSmallIntegersExactly) {
  const auto integer = [&](int64_t, int64_t) { return std::round(uniform(-100, 100)); };
  Problem problem = plain_problem(kBf16, 100, 110, 700, integer, integer);
  expect_exact(problem);
}

TEST_P(Int16, DoesNotOverflowOnParallelLines) {
  for (int mantissa = 128; mantissa < 256; mantissa += 5) {
    const auto same = [&](int64_t, int64_t) { return static_cast<float>(mantissa); };
    Problem problem = plain_problem(kBf16, 100, 110, 256, same, same);
    expect_exact(problem);
  }
}

INSTANTIATE_TEST_SUITE_P(Builds, Int16,
                         testing::ValuesIn(runnable_kernels().begin(), runnable_kernels().end()),
                         build_name);

}  // namespace
}  // namespace castwise::cpu::test
