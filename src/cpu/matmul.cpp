#include "cpu/matmul.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <span>

#include "cpu/report.h"
#include "cpu/runtime.h"

namespace castwise::cpu {
namespace {

std::atomic<int64_t> int16_tried{0};
std::atomic<int64_t> int16_redone{0};

// Below these sizes, quantising and its guard cost more than the faster arithmetic saves.
constexpr int64_t kInt16LeastLines = 24;
constexpr int64_t kInt16LeastDepth = 48;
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

template <class Bits>
void copy_elements(const Matrix& source, const Matrix& target, int64_t length) {
  const auto* from = static_cast<const Bits*>(source.data);
  auto* to = static_cast<Bits*>(target.data);
  for (int64_t i = 0; i < length; ++i) to[i * target.col_stride] = from[i * source.col_stride];
}

void copy_row(const Matrix& source, const Matrix& target, int64_t length) {
  (source.element == Element::kFp32 ? copy_elements<float>
                                    : copy_elements<uint16_t>)(source, target, length);
}

Element gathered_as(const Matrix& source) {
  return is_coded(source) ? Element::kFp32 : source.element;
}

void decode_row(const Matrix& source, float* target, int64_t length, const Kernels& kernels) {
  if (source.col_stride == 1) return kernels.decode(source.coded(), source.origin, length, target);
  for (int64_t i = 0; i < length; ++i) target[i] = source.coded().at(source.from(0, i).origin);
}

Matrix gather_rows(const Matrix& source, std::span<const int64_t> rows, int64_t length,
                   const Scratch& memory, const Kernels& kernels) {
  const Matrix dense{memory.as<void>(), gathered_as(source), length, 1};
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (is_coded(source)) {
      decode_row(source.from(rows[i], 0), memory.as<float>() + i * length, length, kernels);
    } else {
      copy_row(source.from(rows[i], 0), dense.from(i, 0), length);
    }
  }
  return dense;
}

void redo(const Product& product, std::span<const int64_t> rows, const Kernels& kernels) {
  const int64_t count = std::ssize(rows);
  const Scratch a(count * product.k * size_of(gathered_as(product.a)));
  const Scratch addend(product.beta == 0 ? 0 : count * product.n * size_of(product.addend.element));
  const Scratch out(count * product.n * size_of(product.out.element));
  Product part = product;
  part.m = count;
  part.a = gather_rows(product.a, rows, product.k, a, kernels);
  if (product.beta != 0)
    part.addend = gather_rows(product.addend, rows, product.n, addend, kernels);
  part.out = {out.as<void>(), product.out.element, product.n, 1};
  multiply_in_fp32(part, kernels);
  for (int64_t i = 0; i < count; ++i) {
    copy_row(part.out.from(i, 0), product.out.from(rows[i], 0), product.n);
  }
}

/// A few hundred at a time, so that the copies stay small beside a 4-bit operand.
void redo_rows(const Product& product, const bool* doubtful, const Kernels& kernels) {
  std::array<int64_t, 384> rows;
  for (int64_t row = 0; row < product.m;) {
    size_t count = 0;
    for (; row < product.m && count < rows.size(); ++row) {
      if (doubtful[row]) rows[count++] = row;
    }
    if (count > 0) redo(product, std::span(rows).first(count), kernels);
  }
}

void multiply_in_int16(const Product& product, const Kernels& kernels) {
  const Scratch flags(product.m + product.n);
  bool* doubtful_rows = flags.as<bool>();
  bool* doubtful_cols = doubtful_rows + product.m;
  kernels.int16_route(product, doubtful_rows, doubtful_cols);

  const int64_t rows = std::count(doubtful_rows, doubtful_rows + product.m, true);
  const int64_t cols = std::count(doubtful_cols, doubtful_cols + product.n, true);
  const int64_t outputs = product.m * product.n;
  int64_t redone = rows * product.n + cols * product.m;
  if (2 * redone > outputs) {
    redone = outputs;
    multiply_in_fp32(product, kernels);
  } else {
    redo_rows(product, doubtful_rows, kernels);
    redo_rows(product.transposed(), doubtful_cols, kernels);
  }
  int16_tried.fetch_add(outputs * product.k, std::memory_order_relaxed);
  int16_redone.fetch_add(redone * product.k, std::memory_order_relaxed);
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
    multiply_in_int16(with_small_a(product), kernels);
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

Int16Work int16_work() { return {int16_tried.load(), int16_redone.load()}; }

}  // namespace castwise::cpu
