#include <array>

#include "policy/policy.h"

namespace castwise {
namespace {

constexpr std::array<std::string_view, 5> kNames{"lower", "fp32", "widest", "follow", "keep"};

}  // namespace

std::string_view to_string(Rule rule) { return kNames.at(static_cast<size_t>(rule)); }

std::optional<Rule> policy::parse_rule(std::string_view name) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == name) return static_cast<Rule>(i);
  }
  return std::nullopt;
}

std::string policy::rule_names() {
  std::string names;
  for (const std::string_view name : kNames) (names += names.empty() ? "" : ", ") += name;
  return names;
}

}  // namespace castwise
