// Vector types, and the primitives that differ by instruction set. Everything else is written once,
// in the compiler's vector extensions. CASTWISE_ISA names the namespace of the build.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/product.h"

#if defined(__AVX512BW__)
#include "cpu/isa/avx512.h"
#elif defined(__AVX2__)
#include "cpu/isa/avx2.h"
#elif defined(CASTWISE_NEON)
#include "cpu/isa/neon.h"
#else
#include "cpu/isa/generic.h"
#endif
