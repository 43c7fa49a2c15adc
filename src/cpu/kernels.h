// The kernels that are built once for each instruction set, and the choice among the builds.
#pragma once

#include <span>

#include "cpu/attention.h"
#include "cpu/depthwise.h"
#include "cpu/product.h"

namespace castwise::cpu {

/// The most rows that `Kernels::few_rows` takes.
constexpr int64_t kFewRows = 6;

struct Kernels {
  const char* name;

  /// Streams `b` once, without packing it. For 16-bit precisions; one of b's strides must be 1.
  void (*few_rows)(const Product&);

  /// The same for a whole 4-bit `b` with contiguous columns, whose length is a multiple of 32.
  void (*few_rows_coded)(const Product&);
  /// Up to how many bf16 rows that beats packing the weight.
  int64_t most_coded_bf16_rows;

  /// Blocked, with exact products and fp32 sums. Takes any product.
  void (*float_route)(const Product&);

  /// Blocked, in int16 arithmetic, for bf16; null where that is no faster. Returns how many of the
  /// multiply-adds it had to take in fp32.
  int64_t (*int16_route)(const Product&);

  /// These run on the calling thread.
  void (*attend)(const Attention&);
  void (*attend_backward)(const AttentionGradients&);
  void (*depthwise)(const Depthwise&);

  /// Writes `count` consecutive elements in fp32, on the calling thread.
  void (*decode)(const format::Coded&, int64_t first, int64_t count, float* target);
};

/// The builds that this CPU can run and ATEN_CPU_CAPABILITY allows, slowest first.
std::span<const Kernels* const> runnable_kernels();

const Kernels& best_kernels();

}  // namespace castwise::cpu
