#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "castwise/export.h"
#include "castwise/rule.h"

namespace castwise {

/// Replaces the engine behind autocast, and PyTorch's 16-bit CPU kernels, for the whole process.
/// Like any registration with PyTorch's dispatcher, it must not run while other threads run ops.
CASTWISE_API void install();

/// Restores PyTorch's engine and kernels. Rules from `register_rule` stay in force.
CASTWISE_API void uninstall();

CASTWISE_API bool is_installed();

/// Names one call of `register_rule`. The rule outlives the handle unless `remove` is called.
class CASTWISE_API RuleHandle {
 public:
  explicit RuleHandle(uint64_t id) : id_(id) {}

  /// Brings back the rule that was in force before. A second call does nothing.
  void remove() const;

 private:
  uint64_t id_;
};

/// Gives an op a rule on every device, with or without `install()`. `op` is "ns::name", for all its
/// overloads but the `out=` ones, or "ns::name.overload". `args` names the arguments to cast; empty
/// means all. The first rule for an op must not be registered while other threads run ops.
/// Throws c10::ValueError, listing the valid names, for an unknown op, rule or argument.
CASTWISE_API RuleHandle register_rule(std::string_view op, Rule rule,
                                      const std::vector<std::string>& args = {});
CASTWISE_API RuleHandle register_rule(std::string_view op, std::string_view rule,
                                      const std::vector<std::string>& args = {});

/// The latest registered rule of an op, or else the table's.
CASTWISE_API Rule rule(std::string_view op);

}  // namespace castwise
