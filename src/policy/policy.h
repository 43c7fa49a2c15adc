// What the table, or a user, has decided about one op. Data only: no tensors, no schemas.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "castwise/rule.h"

namespace castwise::policy {

/// How an overload delivers its result.
enum class Form : uint8_t { kReturns, kInPlace, kOut };

/// What an argument is to its op, where the schema does not say.
enum class Role : uint8_t {
  kValue,          // Cast by the rule.
  kUntouched,      // Never cast or set.
  kWidensItself,   // A flag that asks for an fp32 result, and then needs the 16-bit input.
  kFill,           // A constant that saturates if the tensor it goes into cannot hold it.
  kAddedMask,      // Saturates at half the range when narrowed, to leave room for the score.
  kAttentionMask,  // An added mask that stays fp32 where the kernel takes that.
  kNormParameter,  // Always fp32, so that the input may keep its dtype.
  kNormStatistic,  // The same, and written although the schema may not say so.
};

/// What casting arguments cannot express.
enum class Quirk : uint8_t {
  kNone,
  kRefusedOnAccelerators,  // As in PyTorch.
  kFp32SideResults,        // The results after the first are statistics or a softmax.
  kUnfusedEncoderLayer,    // The fused op's parts each need their own rule.
};

struct Policy {
  Rule rule = Rule::kKeep;
  /// The arguments to cast. Empty means all.
  std::vector<std::string> args;
  /// Whether it comes from the table rather than from a user.
  bool built_in = true;
};

std::optional<Rule> parse_rule(std::string_view name);

/// The names of all rules, for messages.
std::string rule_names();

// These take the name of an op without its overload, such as "aten::mm".

/// Empty where the table is silent, which means `keep`.
std::optional<Rule> table_rule(std::string_view op, std::string_view overload, Form form);
Role role_of(std::string_view op, std::string_view argument);
Quirk quirk_of(std::string_view op);
/// Whether the op runs once for each index of its lists, each time with its own dtypes.
bool is_foreach(std::string_view op);

}  // namespace castwise::policy
