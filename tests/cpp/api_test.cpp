// The public API, in a process without Python.
#include <ATen/autocast_mode.h>
#include <castwise/castwise.h>
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

namespace {

struct Region {
  Region() {
    at::autocast::set_autocast_enabled(at::kCPU, true);
    at::autocast::increment_nesting();
  }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() {
    if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(at::kCPU, false);
  }
};

at::ScalarType softmax_dtype() {
  const Region region;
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

}  // namespace
