// What a product is for, as far as the int16 route cares: which of its operands may be masks.
//
// A zero in a mask hides the value that it multiplies from every bit of the result, so the route
// takes such lines in fp32. Any operand may be one, unless we know better: the zeros that a ReLU or
// dropout leaves in a layer's input meet only weights, and those in a gradient hide no future. The
// answer is the same whether an operand is cast, cached or read directly.
#pragma once

#include "dispatch/registration.h"

namespace castwise::cpu {

enum class Purpose : uint8_t { kUnknown, kWeightIsA, kWeightIsB, kGradient };

/// For a product of two matrices on this thread. `is_layer` says that b is known to be a weight.
Purpose purpose_of_matrices(bool is_layer);

/// Lets `purpose_of_matrices` know the products that aten::linear turns into.
dispatch::Registration watch_linear();

}  // namespace castwise::cpu
