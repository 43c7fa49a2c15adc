// What the registry can tell beyond the public API.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "castwise/engine.h"

namespace c10 {
class OperatorHandle;
}  // namespace c10

namespace castwise::engine {

struct RuleInForce {
  std::string op;
  Rule rule;
  std::vector<std::string> args;
  bool registered;
};

std::optional<RuleInForce> decided_rule(const c10::OperatorHandle& op);

/// Every overload that the table or `register_rule` has decided on, in order of name.
CASTWISE_API std::vector<RuleInForce> list_rules();

/// Differs whenever a trace could: empty while PyTorch's own engine is all there is.
CASTWISE_API std::string fingerprint();

}  // namespace castwise::engine
