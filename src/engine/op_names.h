// Finding ops by the names that users give.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

namespace castwise::engine {

/// Every op that has a schema, in order of name.
std::vector<c10::OperatorHandle> all_ops();

/// The one overload that "ns::name.overload" names, or those of "ns::name" without the `out=` ones,
/// the default first. The error for an unknown name starts with `caller` and lists near ones.
std::vector<c10::OperatorHandle> find_overloads(std::string_view caller, std::string_view name);

/// Throws unless each of `args` is a tensor argument of one of the overloads.
void check_arguments(std::string_view caller, const std::vector<c10::OperatorHandle>& overloads,
                     const std::vector<std::string>& args);

}  // namespace castwise::engine
