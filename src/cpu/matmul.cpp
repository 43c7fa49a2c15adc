#include "cpu/matmul.h"

#include <algorithm>
#include <atomic>

#include "cpu/report.h"
#include "cpu/runtime.h"

namespace castwise::cpu {
namespace {

std::atomic<int64_t> int16_tried{0};
std::atomic<int64_t> int16_in_fp32{0};

// Below these sizes, quantising costs more than the faster arithmetic saves.
constexpr int64_t kInt16LeastLines = 24;
constexpr int64_t kInt16LeastDepth = 96;
constexpr int64_t kInt16LeastWork = 1 << 21;

bool is_coded(const Matrix& matrix) { return matrix.element == Element::kFourBit; }

/// The kernels keep a in the cache and stream b, so a should be the smaller. Turning the product
/// makes its output column-major, which takes a clear difference and some depth to repay.
Product with_small_a(const Product& product) {
  const bool repays = product.m > 2 * product.n && (product.k >= 64 || product.n < 16);
  const bool turn = product.n <= kFewRows ? product.m > product.n : repays;
  return turn ? product.transposed() : product;
}

void multiply_in_fp32(const Product& given, const Kernels& kernels) {
  const Product product = with_small_a(given);
  const bool streams = (product.b.row_stride == 1 || product.b.col_stride == 1) &&
                       !is_coded(product.a) && !is_coded(product.b) &&
                       product.precision != Element::kFp32;
  (product.m <= kFewRows && streams ? kernels.few_rows : kernels.float_route)(product);
}

void multiply(const Product& product, const Kernels& kernels) {
  const int64_t few = product.precision == Element::kBf16 ? kernels.most_coded_bf16_rows : 16;
  if (is_coded(product.b) && product.m <= few && product.b.row_stride == 1 &&
      product.b.col_stride == product.k && product.k % format::kSmallestBlock == 0) {
    return kernels.few_rows_coded(product);
  }
  // fp16 rounds 8 times finer than bf16, too fine to hide the noise of quantising.
  if (kernels.int16_route != nullptr && product.precision == Element::kBf16 &&
      std::min(product.m, product.n) >= kInt16LeastLines && product.k >= kInt16LeastDepth &&
      product.m * product.n * product.k >= kInt16LeastWork) {
    int16_in_fp32 += kernels.int16_route(with_small_a(product));
    int16_tried += product.m * product.n * product.k;
  } else {
    multiply_in_fp32(product, kernels);
  }
}

}  // namespace

void matmul(const Product& product, const Batch& batch, const Kernels& kernels) {
  const auto multiply_range = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Product item = product;
      item.a = product.a.advanced(i * batch.a_stride);
      item.b = product.b.advanced(i * batch.b_stride);
      item.addend = product.addend.advanced(i * batch.addend_stride);
      item.out = product.out.advanced(i * batch.out_stride);
      multiply(item, kernels);
    }
  };
  if (batch.count == 1) return multiply(product, kernels);
  deal(batch.count, (product.m + 8) * (product.n + 8) * (product.k + 8), multiply_range);
}

Int16Work int16_work() { return {int16_tried.load(), int16_in_fp32.load()}; }

}  // namespace castwise::cpu
