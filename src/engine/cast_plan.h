// A policy worked out against one op's schema, once, so that a call only walks a short list.
#pragma once

#include <ATen/core/function_schema.h>

#include "engine/direct.h"
#include "policy/policy.h"

namespace castwise::engine {

struct PlannedArgument {
  size_t index;
  policy::Role role;
  bool written;
  bool named_weight;
};

struct CastPlan {
  CastPlan(const c10::FunctionSchema& schema, const policy::Policy& policy);

  Rule rule;
  size_t argument_count;
  size_t result_count;
  /// The arguments that are cast, or written and so decide a dtype.
  std::vector<PlannedArgument> tensors;
  std::vector<size_t> fills;
  std::optional<size_t> dtype_argument;
  bool sets_dtype = false;
  std::optional<size_t> widening_flag;
  policy::Quirk quirk = policy::Quirk::kNone;
  bool is_foreach = false;
  /// Only ATen's ops are known well enough to let them write to a widened copy, which is then
  /// copied back, or to know that their sparse kernels need fp32.
  bool is_aten = false;
  /// The table's rule for batch and instance norm: fp32 parameters let the input keep its dtype.
  bool input_may_stay = false;
  DirectOp direct;
};

inline bool is_aten(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("aten::");
}

policy::Form form_of(const c10::FunctionSchema& schema);

bool holds_tensors(const c10::Argument& argument);

}  // namespace castwise::engine
