// Compiled once for each instruction set, into the namespace CASTWISE_ISA.
#include "cpu/kernel/attention.h"
#include "cpu/kernel/attention_backward.h"
#include "cpu/kernel/depthwise.h"
#include "cpu/kernel/few_rows.h"
#include "cpu/kernel/few_rows_coded.h"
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

template <auto ForBf16, auto ForFp16, auto ForFp32>
void by_any_precision(const Product& product) {
  (product.precision == Element::kFp32 ? ForFp32
                                       : by_precision<ForBf16, ForFp16, Product>)(product);
}

using enum Element;

}  // namespace

extern const Kernels kKernels{
    .name = CASTWISE_NAME_OF(CASTWISE_ISA),
    .few_rows = by_precision<few_rows<kBf16>, few_rows<kFp16>>,
    .few_rows_coded =
        by_any_precision<few_rows_coded<kBf16>, few_rows_coded<kFp16>, few_rows_coded<kFp32>>,
    .most_coded_bf16_rows = Decoder<kBf16>::kElements > kLanes ? 48 : 16,
    .float_route = by_any_precision<float_route<kBf16>, float_route<kFp16>, float_route<kFp32>>,
#if defined(CASTWISE_HAS_INT16)
    .int16_route = int16_route,
#else
    .int16_route = nullptr,
#endif
    .attend = by_precision<attend<kBf16>, attend<kFp16>>,
    .attend_backward =
        [](const AttentionGradients& job) {
          (job.head.precision == kBf16 ? attend_backward<kBf16> : attend_backward<kFp16>)(job);
        },
    .depthwise = by_precision<depthwise<kBf16>, depthwise<kFp16>>,
    .decode = decode,
};

}  // namespace castwise::cpu::CASTWISE_ISA
