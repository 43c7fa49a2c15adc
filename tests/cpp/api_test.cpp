// The public API, in a process without Python.
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <castwise/castwise.h>
#include <gtest/gtest.h>

#include <atomic>
#include <barrier>
#include <thread>

#include "throws.h"

namespace {

/// A region as PyTorch opens it, which installs nothing.
struct StockRegion {
  StockRegion() { at::autocast::set_autocast_enabled(at::kCPU, true); }
  StockRegion(const StockRegion&) = delete;
  StockRegion& operator=(const StockRegion&) = delete;
  ~StockRegion() { at::autocast::set_autocast_enabled(at::kCPU, false); }
};

at::ScalarType product_dtype() { return at::ones({2, 2}).mm(at::ones({2, 2})).scalar_type(); }

at::ScalarType softmax_dtype() {
  const StockRegion region;
  return at::ones({2}, at::kBFloat16).softmax(0).scalar_type();
}

TEST(Api, InstallsAndUninstalls) {
  EXPECT_EQ(softmax_dtype(), at::kBFloat16);
  castwise::install();
  EXPECT_TRUE(castwise::is_installed());
  EXPECT_EQ(softmax_dtype(), at::kFloat);
  castwise::uninstall();
  EXPECT_FALSE(castwise::is_installed());
  EXPECT_EQ(softmax_dtype(), at::kBFloat16);
}

TEST(Api, RefusesAnUnknownArgument) {
  EXPECT_THROW(castwise::register_rule("aten::mm", castwise::Rule::kFp32, {"weight"}),
               c10::ValueError);
  EXPECT_EQ(castwise::rule("aten::mm"), castwise::Rule::kLower);
}

TEST(Api, ChangesARuleWhileAnotherThreadRunsTheOp) {
  castwise::register_rule("aten::softmax", "fp32").remove();
  std::atomic<bool> saw_fp32 = false;
  std::thread runner([&] {
    while (!saw_fp32) saw_fp32 = softmax_dtype() == at::kFloat;
  });
  while (!saw_fp32) {
    const castwise::RuleHandle handle = castwise::register_rule("aten::softmax", "fp32");
    std::this_thread::yield();
    handle.remove();
  }
  runner.join();
  EXPECT_EQ(softmax_dtype(), at::kBFloat16);
}

TEST(Autocast, InstallsNestsAndRestoresAfterAnException) {
  using castwise::Autocast;
  {
    const Autocast outer(at::kCPU, at::kHalf);
    EXPECT_TRUE(castwise::is_installed());
    EXPECT_EQ(product_dtype(), at::kHalf);
    EXPECT_TRUE(throws("cannot be multiplied", [] {
      const Autocast inner(at::kCPU, at::kBFloat16, true, false);
      EXPECT_EQ(product_dtype(), at::kBFloat16);
      EXPECT_FALSE(at::autocast::is_autocast_cache_enabled());
      at::ones({2, 3}).mm(at::ones({2, 3}));
    }));
    EXPECT_TRUE(at::autocast::is_autocast_cache_enabled());
    {
      const auto off = Autocast::disabled(at::kCPU);
      EXPECT_EQ(product_dtype(), at::kFloat);
      const Autocast on_again(at::kCPU);
      EXPECT_EQ(product_dtype(), at::kHalf);
    }
    std::thread([] { EXPECT_EQ(product_dtype(), at::kFloat); }).join();
    EXPECT_EQ(product_dtype(), at::kHalf);
  }
  EXPECT_EQ(product_dtype(), at::kFloat);
  EXPECT_EQ(at::autocast::get_autocast_dtype(at::kCPU), at::kBFloat16);
}

TEST(Autocast, ServesEightThreadsFromOneCacheWhileWeightsChange) {
  castwise::install();
  const at::Tensor weight = at::zeros({128, 128}).requires_grad_();
  std::barrier between_requests(8, [&]() noexcept { weight.variable_data().add_(1); });
  std::atomic<int> wrong = 0;
  const auto serve = [&](at::ScalarType dtype) {
    at::set_num_threads(1);  // ThreadSanitizer cannot see into OpenMP.
    const at::NoGradGuard no_grad;
    for (int step = 1; step <= 50; ++step) {
      between_requests.arrive_and_wait();
      const castwise::Autocast guard(at::kCPU, dtype);
      for (int use = 0; use < 3; ++use) {
        wrong += at::linear(at::ones({1, 128}), weight).eq(128 * step).all().item<bool>() ? 0 : 1;
      }
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int i = 0; i < 8; ++i) threads.emplace_back(serve, i % 2 == 0 ? at::kHalf : at::kBFloat16);
  threads.clear();
  EXPECT_EQ(wrong, 0);
}

// Nothing here waits: watches start and end while other threads take pointers to the same weight.
TEST(Autocast, SeesEachWriteWhileOtherThreadsTakePointersAndLeaveRegions) {
  castwise::install();
  const at::Tensor weight = at::zeros({128, 128});
  const at::Tensor ones = at::ones({1, 128});
  std::atomic<bool> done = false;
  std::vector<std::jthread> others;
  others.reserve(4);
  for (int i = 0; i < 2; ++i) {
    others.emplace_back([&] {
      while (!done) {
        EXPECT_NE(weight.data_ptr(), nullptr);
        std::this_thread::yield();
      }
    });
    others.emplace_back([&] {
      at::set_num_threads(1);
      const at::Tensor own = at::ones({128, 128});
      while (!done) {
        const castwise::Autocast guard(at::kCPU);
        at::linear(at::linear(ones, own), own);
      }
    });
  }
  at::set_num_threads(1);  // ThreadSanitizer cannot see into OpenMP.
  int stale = 0;
  for (int region = 0; region < 2000; ++region) {
    const castwise::Autocast guard(at::kCPU);
    for (int write = 1; write <= 2; ++write) {
      // No sample of the weight has this element, and no version counts the write.
      weight.data_ptr<float>()[128 + 1] = static_cast<float>(write);
      for (int use = 0; use < 3; ++use) {
        stale += at::linear(ones, weight)[0][1].item<int>() == write ? 0 : 1;
      }
    }
  }
  done = true;
  EXPECT_EQ(stale, 0);
}

TEST(Autocast, RefusesABadDtypeOrDevice) {
  EXPECT_TRUE(throws("the dtype is Float", [] { castwise::Autocast(at::kCPU, at::kFloat); }));
  EXPECT_TRUE(throws("no autocast on meta", [] { castwise::Autocast(at::kMeta, at::kHalf); }));
  EXPECT_EQ(product_dtype(), at::kFloat);
}

at::Tensor scaled_sum(const at::Tensor& a, const at::Tensor& b, const at::Tensor& scale) {
  TORCH_CHECK(a.dtype() == b.dtype() && scale.dtype() == at::kFloat, "mixed dtypes");
  return ((a + b) * scale).to(a.dtype());
}

TORCH_LIBRARY(api_test, library) {
  library.def("scaled_sum(Tensor a, Tensor b, *, Tensor scale) -> Tensor");
  library.impl("scaled_sum", c10::DispatchKey::CPU, scaled_sum);
}

TEST(Api, GivesACustomOpARule) {
  const auto call = [] {
    const StockRegion region;
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow("api_test::scaled_sum", "")
        .typed<decltype(scaled_sum)>()
        .call(at::ones({1}), at::ones({1}, at::kHalf), at::ones({1}));
  };
  EXPECT_TRUE(throws("mixed dtypes", call));
  const auto handle = castwise::register_rule("api_test::scaled_sum", "lower", {"a", "b"});
  EXPECT_EQ(call().scalar_type(), at::kBFloat16);
  handle.remove();
}

}  // namespace
