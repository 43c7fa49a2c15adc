// The int16 route's contract, element by element, on inputs that are built to break it.
#include <ATen/Parallel.h>

#include <algorithm>
#include <map>

#include "cpu/report.h"
#include "problem.h"

namespace castwise::cpu::test {
namespace {

constexpr Element kBf16 = Element::kBf16;

Fill transposed(const Fill& lines) {
  return [=](int64_t at, int64_t line) { return lines(line, at); };
}

class Int16 : public EachBuild {
 protected:
  void SetUp() override {
    if (kernels().int16_route == nullptr) GTEST_SKIP() << "this build has no int16 route";
  }

  float uniform(float low, float high) {
    return std::uniform_real_distribution<float>(low, high)(random_);
  }
  float normal() { return std::normal_distribution<float>()(random_); }

  /// Kinds of operands, as functions of the line and the depth.
  std::map<std::string, Fill> structures(int64_t k) {
    const auto centre = [=](int64_t line) { return line * 37 % k; };
    const auto decades = [](int64_t at) { return static_cast<float>(at * 7 % 31 - 15); };
    return {
        {"gaussian", [=, this](int64_t, int64_t) { return normal(); }},
        {"one-signed", [=, this](int64_t, int64_t) { return uniform(0, 1); }},
        {"relu", [=, this](int64_t, int64_t) { return std::max(normal(), 0.0F); }},
        {"softmax", [=, this](int64_t, int64_t) { return std::exp(5 * normal()); }},
        {"peaked", [=, this](int64_t line,
                             int64_t at) { return normal() * (at == centre(line) ? 1 : 1e-5F); }},
        {"bell",
         [=](int64_t line, int64_t at) {
           return std::exp(-std::pow(static_cast<float>(at - centre(line)) / 12, 2.0F));
         }},
        {"banded",
         [=, this](int64_t line, int64_t at) {
           return std::abs(at - centre(line)) < 9 ? normal() : 0;
         }},
        {"triangular",
         [=, this](int64_t line, int64_t at) { return at <= centre(line) ? normal() : 0; }},
        {"block-diagonal",
         [=, this](int64_t line, int64_t at) {
           return at / 50 == centre(line) / 50 ? normal() : 0;
         }},
        {"nearly block-diagonal",
         [=, this](int64_t line, int64_t at) {
           return normal() * (at % 2 == line % 2 ? 1 : 3e-5F);
         }},
        {"sparse", [=, this](int64_t, int64_t) { return uniform(0, 1) < 0.02 ? normal() : 0; }},
        {"constant", [=](int64_t line, int64_t) { return 0.37F * static_cast<float>(line - 3); }},
        {"outlier", [=, this](int64_t, int64_t at) { return at % 97 == 5 ? 3000 : normal(); }},
        {"30 decades",
         [=, this](int64_t, int64_t) { return normal() * std::pow(10.0F, uniform(-15, 15)); }},
        {"scaled channels",
         [=, this](int64_t, int64_t at) { return normal() * std::pow(10.0F, decades(at)); }},
        {"inversely scaled channels",
         [=, this](int64_t, int64_t at) { return normal() * std::pow(10.0F, -decades(at)); }},
        {"scaled lines",
         [=, this](int64_t line, int64_t) {
           return normal() * std::pow(10.0F, 1.2F * decades(line));
         }},
        {"ones and dust",
         [=](int64_t line, int64_t at) { return (at + line) % 3 == 0 ? 1 : 1e-30F; }},
    };
  }

  /// Returns the share of the work that was taken in fp32.
  double run(Problem& problem) {
    const Int16Work before = int16_work();
    problem.run(kernels());
    const Int16Work after = int16_work();
    EXPECT_GT(after.tried, before.tried);
    return static_cast<double>(after.in_fp32 - before.in_fp32) /
           static_cast<double>(after.tried - before.tried);
  }

  Buffer in_fp32(Problem& problem) {
    Kernels without_int16 = kernels();
    without_int16.int16_route = nullptr;
    problem.run(without_int16);
    return problem.out;
  }

  /// Each output is within 2^-7 of the sum of its terms' magnitudes, unless that underflows.
  /// Infinities and NaN are the fp32 route's.
  double expect_contract(Problem& problem) {
    const Buffer reference = in_fp32(problem);
    const double share = run(problem);
    const std::vector<Exact> sums = problem.exact();
    for (int64_t i = 0; i < problem.m * problem.n && !HasFailure(); ++i) {
      const double got = problem.out.at(i / problem.n, i % problem.n);
      const double theirs = reference.at(i / problem.n, i % problem.n);
      if (std::isfinite(theirs) && std::isfinite(got)) {
        EXPECT_NEAR(got, sums[i].value, 0x1p-7 * sums[i].magnitude + 0x1p-126) << "at " << i;
      } else {
        EXPECT_TRUE(got == theirs || (std::isnan(got) && std::isnan(theirs))) << "at " << i;
      }
    }
    return share;
  }

  void expect_exact(Problem& problem) {
    run(problem);
    const std::vector<Exact> sums = problem.exact();
    for (int64_t i = 0; i < problem.m * problem.n; ++i) {
      ASSERT_EQ(problem.out.at(i / problem.n, i % problem.n),
                rounded(static_cast<float>(sums[i].value), kBf16));
    }
  }

  /// The 2-norm of the error, as a multiple of the fp32 route's, which only rounds.
  double error_over_rounding(Problem& problem) {
    const Buffer reference = in_fp32(problem);
    run(problem);
    const std::vector<Exact> sums = problem.exact();
    double ours = 0;
    double theirs = 0;
    for (int64_t i = 0; i < problem.m * problem.n; ++i) {
      ours += std::pow(problem.out.at(i / problem.n, i % problem.n) - sums[i].value, 2);
      theirs += std::pow(reference.at(i / problem.n, i % problem.n) - sums[i].value, 2);
    }
    return std::sqrt(ours / theirs);
  }

  /// Lines of any of the structures, side by side.
  Fill mixture(int64_t k) {
    std::vector<Fill> kinds;
    for (const auto& [name, fill] : structures(k)) kinds.push_back(fill);
    std::ranges::shuffle(kinds, random_);
    return [=](int64_t line, int64_t at) { return kinds[line % kinds.size()](line, at); };
  }
};

void expect_same_rows(const Problem& problem, const Buffer& before, int64_t first, int64_t step,
                      int64_t end) {
  for (int64_t row = first; row < end; row += step) {
    for (int64_t col = 0; col < problem.n; ++col) {
      ASSERT_EQ(std::bit_cast<uint32_t>(problem.out.at(row, col)),
                std::bit_cast<uint32_t>(before.at(row, col)))
          << row << ' ' << col;
    }
  }
}

TEST_P(Int16, KeepsAllOfAGaussianProduct) {
  const int64_t shapes[][3]{{97, 131, 259}, {24, 2111, 1031}, {1061, 601, 97}, {300, 100, 141}};
  for (const auto& [m, n, k] : shapes) {
    for (const Layout layout : {Layout::kRows, Layout::kColumns, Layout::kScattered}) {
      Problem problem = plain_problem(kBf16, m, n, k, gaussian(random_), gaussian(random_), layout);
      problem.a.zeros_are_mask = problem.b.zeros_are_mask = false;  // One may be 0 by chance.
      EXPECT_EQ(expect_contract(problem), 0);
    }
  }
}

TEST_P(Int16, KeepsAllOfAReluLayer) {
  Problem problem = plain_problem(kBf16, 100, 110, 500, structures(500)["relu"], gaussian(random_));
  problem.a.zeros_are_mask = false;
  EXPECT_EQ(expect_contract(problem), 0);
  EXPECT_LE(error_over_rounding(problem), 1.01);
}

TEST_P(Int16, KeepsItsContractOnEachPairOfStructures) {
  const int64_t shapes[][3]{{140, 150, 101}, {90, 100, 250}, {55, 70, 555}, {40, 47, 1151}};
  int trial = 0;
  int partly_in_fp32 = 0;
  for (const auto& [name_a, unused_a] : structures(1)) {
    for (const auto& [name_b, unused_b] : structures(1)) {
      SCOPED_TRACE(testing::Message() << name_a << " times " << name_b);
      const auto [m, n, k] = shapes[random_() % 4];
      Problem problem =
          plain_problem(kBf16, m, n, k, structures(k)[name_a], transposed(structures(k)[name_b]),
                        ++trial % 2 == 0 ? Layout::kRows : Layout::kColumns);
      // So that lines with zeros must pass the test too.
      problem.a.zeros_are_mask = problem.b.zeros_are_mask = false;
      problem.is_gradient = trial % 3 != 0;  // Which has the narrowest margin.
      const double share = expect_contract(problem);
      partly_in_fp32 += static_cast<int>(share > 0 && share < 1);
      if (HasFailure()) return;
    }
  }
  EXPECT_GT(partly_in_fp32, 50);
}

TEST_P(Int16, KeepsItsContractWhereARowMeetsOnlyTheSmallValuesOfAColumn) {
  for (int step = 0; step < 22; ++step) {
    const float small = 1e-6F * std::pow(1.7F, static_cast<float>(step));
    SCOPED_TRACE(small);
    // Every small value rounds the same way, so that the errors add up.
    const auto column = [&](int64_t at, int64_t) { return at % 10 == 0 ? small : uniform(1, 2); };
    const auto row = [&](int64_t, int64_t at) { return at % 10 == 0 ? uniform(1, 2) : 0; };
    Problem problem = plain_problem(kBf16, 90, 100, 256, row, column);
    problem.a.zeros_are_mask = false;
    problem.is_gradient = true;
    expect_contract(problem);
  }
}

TEST_P(Int16, KeepsItsContractAtTheEndsOfTheRange) {
  for (int trial = 0; trial < 40 && !HasFailure(); ++trial) {
    const float scale_a = std::pow(10.0F, uniform(-36, 19));
    const float scale_b = std::pow(10.0F, uniform(-19, 17));
    Problem problem = plain_problem(
        kBf16, 70, 110, 300, [&](int64_t, int64_t) { return normal() * scale_a; },
        [&](int64_t, int64_t) { return normal() * scale_b; });
    problem.a.set(trial, 7, trial % 2 == 0 ? kInfinity : kNan);
    problem.b.set(200, trial, -kInfinity);
    for (int64_t at = 0; at < problem.k; ++at) problem.a.set(69, at, 0);
    expect_contract(problem);
  }
}

TEST_P(Int16, KeepsItsContractWhenTheAddendCancelsTheProduct) {
  Problem problem = plain_problem(kBf16, 100, 110, 300, mixture(300), gaussian(random_));
  problem.run(kernels());
  problem.addend = problem.out;
  problem.beta = -1;
  expect_contract(problem);
}

TEST_P(Int16, KeepsAColumnThatIgnoresAnOutlierAccurate) {
  for (const int64_t k : {128, 256, 1024}) {
    for (int step = 0; step < 20; ++step) {
      const float outlier = 10 * std::pow(1.6F, static_cast<float>(step));
      for (const float weight : {0.0F, 1e-9F}) {
        Problem problem = plain_problem(
            kBf16, 24, (1 << 17) / k, k,
            [&](int64_t, int64_t at) { return at == 7 ? outlier : normal(); },
            [&](int64_t at, int64_t) { return at == 7 ? weight : normal(); });
        // A weight's zero is a mask, which keeps it exact. Any other value is within the margin.
        EXPECT_LE(error_over_rounding(problem), weight == 0 ? 1 : 1.25) << k << ' ' << outlier;
      }
    }
  }
}

TEST_P(Int16, GivesARowTheSameBitsBesideAnyOtherRows) {
  for (const int64_t k : {200, 700, 1300}) {
    for (const bool masks : {false, true}) {
      Problem problem = plain_problem(kBf16, 108, 130, k, mixture(k), transposed(mixture(k)));
      problem.a.zeros_are_mask = problem.b.zeros_are_mask = masks;
      run(problem);
      const Buffer before = problem.out;
      for (const auto& [name, fill] : structures(k)) {
        SCOPED_TRACE(name);
        for (int64_t i = 0; i < problem.m * k; ++i) {
          if (i / k % 5 != 0) problem.a.set(i / k, i % k, fill(i / k, i % k));
        }
        run(problem);
        expect_same_rows(problem, before, 0, 5, problem.m);
      }
    }
  }
}

TEST_P(Int16, GivesMasksTheBitsOfFp32WhetherOrNotAllLinesAreMasks) {
  Problem problem = plain_problem(kBf16, 60, 70, 2100, structures(2100)["relu"], gaussian(random_));
  const Buffer reference = in_fp32(problem);
  EXPECT_EQ(run(problem), 1);
  expect_same_rows(problem, reference, 0, 1, problem.m);
  for (int64_t at = 0; at < problem.k; ++at) problem.a.set(59, at, normal());
  EXPECT_LT(run(problem), 1);
  expect_same_rows(problem, reference, 0, 1, 59);
}

TEST_P(Int16, HidesWhatAMaskHides) {
  constexpr int64_t kTokens = 1100;
  for (const int64_t present : {100, 640, 1099}) {
    // Tokens come in order, or in a fixed shuffle.
    for (const int64_t stride : {1, 7}) {
      const auto time_of = [&](int64_t at) { return at * stride % kTokens; };
      Problem problem = plain_problem(
          kBf16, kTokens, 24, kTokens,
          [&](int64_t row, int64_t at) { return time_of(at) <= row ? normal() : 0; },
          gaussian(random_));
      run(problem);
      const Buffer before = problem.out;
      for (int64_t i = 0; i < kTokens * problem.n; ++i) {
        if (time_of(i / problem.n) >= present)
          problem.b.set(i / problem.n, i % problem.n, 300 * normal());
      }
      run(problem);
      expect_same_rows(problem, before, 0, 1, present);
    }
  }
}

TEST_P(Int16, MakesAGramMatrixSymmetric) {
  for (const int64_t k : {150, 500, 1300}) {
    for (const bool masks : {false, true}) {
      Problem problem = plain_problem(kBf16, 150, 150, k, mixture(k), gaussian(random_));
      for (int64_t i = 0; i < 150 * k; ++i) problem.b.set(i % k, i / k, problem.a.at(i / k, i % k));
      problem.a.zeros_are_mask = problem.b.zeros_are_mask = masks;
      run(problem);
      for (int64_t i = 0; i < problem.m * problem.n; ++i) {
        ASSERT_EQ(problem.out.at(i / 150, i % 150), problem.out.at(i % 150, i / 150)) << i;
      }
    }
  }
}

TEST_P(Int16, GivesStructuredDataTheSameBitsOnAnyNumberOfThreads) {
  const int threads = at::get_num_threads();
  Problem problem = plain_problem(kBf16, 150, 130, 1300, mixture(1300), transposed(mixture(1300)));
  at::set_num_threads(1);
  run(problem);
  const Buffer alone = problem.out;
  for (const int count : {2, 7}) {
    at::set_num_threads(count);
    run(problem);
    expect_same_rows(problem, alone, 0, 1, problem.m);
  }
  at::set_num_threads(threads);
}

TEST_P(Int16, SelectsExactlyWithOneHotLines) {
  const auto one_hot = [](int64_t row, int64_t col) { return row == col ? 1.0F : 0.0F; };
  for (const bool masks : {false, true}) {
    Problem right = plain_problem(kBf16, 100, 200, 200, gaussian(random_), one_hot);
    Problem left = plain_problem(kBf16, 200, 100, 200, one_hot, gaussian(random_));
    right.b.zeros_are_mask = left.a.zeros_are_mask = masks;
    expect_exact(right);
    expect_exact(left);
  }
}

TEST_P(Int16, MultipliesSmallIntegersExactly) {
  const auto integer = [&](int64_t, int64_t) { return std::round(uniform(-100, 100)); };
  Problem problem = plain_problem(kBf16, 100, 110, 700, integer, integer);
  expect_exact(problem);
  problem.a.zeros_are_mask = problem.b.zeros_are_mask = false;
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
