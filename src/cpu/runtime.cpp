#include "cpu/runtime.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <memory>

namespace castwise::cpu {
namespace {

// Holds the largest blocks of a product. Pages that no product has touched take no memory.
constexpr int64_t kStackBytes = int64_t{24} << 20;

struct Stack {
  std::unique_ptr<void, void (*)(void*)> base{c10::alloc_cpu(kStackBytes), c10::free_cpu};
  int64_t used = 0;
};

Stack& this_threads_stack() {
  thread_local Stack stack;
  return stack;
}

}  // namespace

int64_t available_threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void parallel_ranges(int64_t count, int64_t grain, const void* body,
                     void (*call)(const void*, int64_t, int64_t)) {
  at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) { call(body, begin, end); });
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr size_t kHugePage = 2 << 20;
  auto rest = static_cast<size_t>(bytes);
  if (std::align(kHugePage, kHugePage, data, rest) == nullptr) return;
  madvise(data, rest / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only advice: it may be refused.
#endif
}

Scratch::Scratch(int64_t bytes) {
  Stack& stack = this_threads_stack();
  bytes = round_up(bytes + 1, 64);
  if (stack.used + bytes > kStackBytes) {
    data_ = c10::alloc_cpu(bytes);
    return;
  }
  data_ = static_cast<char*>(stack.base.get()) + stack.used;
  stack_bytes_ = bytes;
  stack.used += bytes;
}

Scratch::~Scratch() {
  if (stack_bytes_ == 0) c10::free_cpu(data_);
  this_threads_stack().used -= stack_bytes_;
}

}  // namespace castwise::cpu
