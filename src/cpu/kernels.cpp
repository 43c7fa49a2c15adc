#include "cpu/kernels.h"

#include <ATen/Version.h>

#include <string>
#include <vector>

#include "cpu/features.h"
#include "cpu/report.h"

namespace castwise::cpu {

#define CASTWISE_DECLARE_BUILD(isa) \
  namespace isa {                   \
  extern const Kernels kKernels;    \
  }
CASTWISE_DECLARE_BUILD(generic)
CASTWISE_DECLARE_BUILD(neon)
CASTWISE_DECLARE_BUILD(avx2)
CASTWISE_DECLARE_BUILD(avx_vnni)
CASTWISE_DECLARE_BUILD(avx512)
CASTWISE_DECLARE_BUILD(avx512_vnni)
CASTWISE_DECLARE_BUILD(avx512_bf16)

namespace {

std::vector<const Kernels*> detect_builds() {
  std::vector<const Kernels*> builds{&generic::kKernels};
#if defined(__x86_64__)
  const std::string allowed = at::get_cpu_capability();
  if (!allowed.starts_with("AVX") || !__builtin_cpu_supports("avx2")) return builds;
  builds.push_back(&avx2::kKernels);
  if (has_avx_vnni()) builds.push_back(&avx_vnni::kKernels);
  if (allowed != "AVX512" || !__builtin_cpu_supports("avx512bw")) return builds;
  builds.push_back(&avx512::kKernels);
  if (__builtin_cpu_supports("avx512vnni")) builds.push_back(&avx512_vnni::kKernels);
  // Intel's bf16 dot products have half the rate of its int16 ones; AMD's have the same.
  if (native_support(Element::kBf16) != Native::kNone && __builtin_cpu_is("amd")) {
    builds.push_back(&avx512_bf16::kKernels);
  }
#elif defined(__aarch64__)
  builds.push_back(&neon::kKernels);
#endif
  return builds;
}

}  // namespace

std::span<const Kernels* const> runnable_kernels() {
  static const std::vector<const Kernels*> builds = detect_builds();
  return builds;
}

const Kernels& best_kernels() { return *runnable_kernels().back(); }

std::string describe_path() {
  std::string path = best_kernels().name;
  if (native_support(Element::kBf16) == Native::kMatrixUnits) path += ", oneDNN for bf16";
  if (native_support(Element::kFp16) == Native::kMatrixUnits) path += ", oneDNN for fp16";
  return path;
}

}  // namespace castwise::cpu
