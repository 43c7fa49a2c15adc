// Compiled once for each instruction set, into the namespace CASTWISE_ISA.
#include "cpu/kernel/attention.h"
#include "cpu/kernel/few_rows.h"
#include "cpu/kernel/float_route.h"
#include "cpu/kernels.h"

#if defined(CASTWISE_HAS_INT16)
#include "cpu/kernel/int16_route.h"
#endif

#define CASTWISE_QUOTE(name) #name
#define CASTWISE_NAME_OF(isa) CASTWISE_QUOTE(isa)

namespace castwise::cpu::CASTWISE_ISA {
namespace {

template <auto ForBf16, auto ForFp16, class Job>
void by_precision(const Job& job) {
  (job.precision == Element::kBf16 ? ForBf16 : ForFp16)(job);
}

}  // namespace

extern const Kernels kKernels{
    .name = CASTWISE_NAME_OF(CASTWISE_ISA),
    .few_rows = by_precision<few_rows<Element::kBf16>, few_rows<Element::kFp16>>,
    .float_route = by_precision<float_route<Element::kBf16>, float_route<Element::kFp16>>,
#if defined(CASTWISE_HAS_INT16)
    .int16_route = int16_route,
#else
    .int16_route = nullptr,
#endif
    .attend = by_precision<attend<Element::kBf16>, attend<Element::kFp16>>,
};

}  // namespace castwise::cpu::CASTWISE_ISA
