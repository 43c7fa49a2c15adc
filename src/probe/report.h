// What a probe found, as plain data.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace castwise::probe {

/// Errors are relative 2-norms. Indices are into the report's lists.
struct Op {
  std::string name;
  size_t module = 0;
  std::string source;
  /// For an op of the backward pass: the forward op that it belongs to, whose module and source it
  /// has.
  std::optional<std::string> backward_of;
  std::vector<std::string> input_dtypes;
  std::vector<std::string> output_dtypes;
  std::string rule;
  int64_t casts = 0;
  int64_t cast_bytes = 0;
  int64_t multiply_adds = 0;

  /// The largest magnitude of its results under autocast and in fp32, and their typical one in
  /// fp32.
  double peak = 0;
  double fp32_peak = 0;
  double fp32_rms = 0;
  /// Whether its results have an inf or a NaN that fp32's lack.
  bool overflows = false;
  /// The share of its nonzero fp32 gradients that its dtype flushes to zero.
  double underflow = 0;

  /// Against the same op in fp32 on the same inputs.
  double added_error = 0;
  /// Against the fp32 run: of its worst input, and of its results.
  double inherited_error = 0;
  double error = 0;
  /// The op that gave its worst input.
  std::optional<size_t> feeder;

  bool is_low = false;  // Whether it computed anything in 16 bits.
  bool lacks_rule = false;
};

/// Each figure covers the forward ops of a module and of those inside it.
struct Module {
  std::string name;
  std::optional<size_t> parent;
  int64_t ops = 0;
  std::vector<std::string> input_dtypes;
  std::vector<std::string> output_dtypes;
  int64_t casts = 0;
  int64_t cast_bytes = 0;
  /// The range is that of its largest 16-bit result, or if it has none of its last result.
  bool is_low = false;
  double peak = 0;
  double fp32_peak = 0;
  double fp32_rms = 0;
  bool overflows = false;
  double underflow = 0;  // Of its gradients.
  double added_error = 0;
  double error = 0;
  bool is_leaf = true;  // No module inside it ran an op.
};

struct Finding {
  /// "overflow", "amplified", "inexact" or "underflow".
  std::string kind;
  size_t op = 0;
  /// The op that amplifies the rounding of `op`.
  std::optional<size_t> amplifier;
};

struct Report {
  std::vector<Op> ops;
  std::vector<Module> modules;
  /// The worst first.
  std::vector<Finding> findings;
  /// The share of the matmuls' work that ran in 16 bits.
  double low_share = 0;
  /// The share of nonzero 16-bit gradients that are flushed to zero, and the least power of two
  /// that saves nearly all of those that it can without an overflow.
  double underflow = 0;
  double loss_scale = 1;
  /// The leaf modules, in the order in which fp32 is likeliest to help.
  std::vector<size_t> suspects;
};

}  // namespace castwise::probe
