// Threads and working memory for the kernels. Both are compiled once, for the baseline instruction
// set, so that no kernel instantiates a library template with instructions that the CPU may lack.
#pragma once

#include "cpu/product.h"

namespace castwise::cpu {

/// The threads that `parallel` may use: 1 inside a parallel region.
int64_t available_threads();

void parallel_ranges(int64_t count, int64_t grain, const void* body,
                     void (*call)(const void* body, int64_t begin, int64_t end));

/// Calls body(begin, end) over [0, count). `cost` is the work in one item, in multiply-adds or
/// their like; work too small to repay waking a thread stays on this one.
template <class Body>
void parallel(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kWorkPerThread = 1 << 17;  // About 3 microseconds.
  if (count == 1 || count * cost < 2 * kWorkPerThread) return body(0, count);
  parallel_ranges(count, ceil_div(kWorkPerThread, cost), &body,
                  [](const void* erased, int64_t begin, int64_t end) {
                    (*static_cast<const Body*>(erased))(begin, end);
                  });
}

/// The same, for items that can use threads themselves. Whole items go to threads while they divide
/// evenly; the threads then share each of the rest.
template <class Body>
void deal(int64_t count, int64_t cost, const Body& body) {
  const int64_t threads = available_threads();
  const int64_t dealt = cost > threads << 20 ? count / threads * threads : count;
  parallel(dealt, cost, body);
  body(dealt, count);
}

/// For fresh memory that is about to be written whole. Faulting a large tensor in 4 KB at a time
/// can take as long as computing it.
void prefer_huge_pages(void* data, int64_t bytes);

/// Uninitialised memory, aligned to a cache line, from a stack that each thread keeps: fresh pages
/// cost more to fault in than a small product takes. Release in reverse order, on the same thread.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  CASTWISE_INLINE T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  int64_t stack_bytes_ = 0;  // Zero for a block that did not fit and came from the heap.
};

}  // namespace castwise::cpu
