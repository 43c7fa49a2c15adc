// One head of scaled dot-product attention as the kernels see it.
#pragma once

#include "cpu/product.h"

namespace castwise::cpu {

/// out = softmax(scale * query @ key^T + mask) @ value, in fp32 and rounded once. A query that may
/// see no key gives zeros. Each matrix has a row for each query or key, and all but the mask have
/// contiguous rows of `width` elements of `precision`.
struct Attention {
  Element precision = Element::kBf16;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t width = 0;
  Matrix query;
  Matrix key;
  Matrix value;
  Matrix mask;  // Null, of `precision`, or fp32; it is never rounded.
  Matrix out;
  Matrix logsumexp;  // One fp32 column, for the backward pass.
  float scale = 1;
  bool causal = false;
  /// Where the first query stands among all, for the causal mask.
  int64_t first_position = 0;
};

/// The backward pass of a whole head. Each gradient has the shape of its matrix; those of the
/// inputs are of the head's precision or, unrounded, fp32.
struct AttentionGradients {
  Attention head;
  Matrix of_out;  // With any strides.
  Matrix of_query;
  Matrix of_key;
  Matrix of_value;
};

/// The most queries that `Kernels::attend` takes. Their sums stay in L2.
constexpr int64_t kMostQueries = 512;
/// Up to this many queries read keys and values in place. More are worth packing them for.
constexpr int64_t kFewQueries = 4;

}  // namespace castwise::cpu
