#include "cpu/kernels.h"

#include <ATen/Version.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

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

namespace {

#if defined(__x86_64__)

// Bits of CPUID leaf 7, sub-leaf 1, EAX, which older compilers have no name for.
constexpr unsigned kAvxVnniBit = 4;
constexpr unsigned kAvx512Bf16Bit = 5;
constexpr unsigned kAmxFp16Bit = 21;

bool has_feature(unsigned bit) {
  unsigned eax = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && ((eax >> bit) & 1U) != 0;
}

std::vector<const Kernels*> detect_builds() {
  const std::string allowed = at::get_cpu_capability();
  std::vector<const Kernels*> builds{&generic::kKernels};
  if (!allowed.starts_with("AVX") || !__builtin_cpu_supports("avx2")) return builds;
  builds.push_back(&avx2::kKernels);
  if (has_feature(kAvxVnniBit)) builds.push_back(&avx_vnni::kKernels);
  if (allowed != "AVX512" || !__builtin_cpu_supports("avx512bw")) return builds;
  builds.push_back(&avx512::kKernels);
  if (__builtin_cpu_supports("avx512vnni")) builds.push_back(&avx512_vnni::kKernels);
  return builds;
}

bool detect_matrix_instructions(Element precision) {
  const bool bf16 = precision == Element::kBf16;
  if (!__builtin_cpu_supports("avx512bw") || !has_feature(bf16 ? kAvx512Bf16Bit : kAmxFp16Bit)) {
    return false;
  }
  const char* setting = std::getenv("ONEDNN_MAX_CPU_ISA");
  if (setting == nullptr) setting = std::getenv("DNNL_MAX_CPU_ISA");
  std::string limit = setting == nullptr ? "" : setting;
  std::ranges::transform(limit, limit.begin(), [](unsigned char c) { return std::toupper(c); });
  if (limit.empty() || limit == "ALL" || limit == "DEFAULT") return true;
  const auto names = [&](const char* part) { return limit.find(part) != std::string::npos; };
  if (bf16) return names("BF16") || names("FP16") || names("AMX") || names("AVX10");
  return names("AMX_FP16") || names("AMX_2");
}

#else

std::vector<const Kernels*> detect_builds() {
#if defined(__aarch64__)
  return {&generic::kKernels, &neon::kKernels};
#else
  return {&generic::kKernels};
#endif
}

bool detect_matrix_instructions([[maybe_unused]] Element precision) {
#if defined(HWCAP2_BF16)
  return precision == Element::kBf16 && (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  return false;
#endif
}

#endif

}  // namespace

std::span<const Kernels* const> runnable_kernels() {
  static const std::vector<const Kernels*> builds = detect_builds();
  return builds;
}

const Kernels& best_kernels() { return *runnable_kernels().back(); }

bool has_matrix_instructions(Element precision) {
  static const bool bf16 = detect_matrix_instructions(Element::kBf16);
  static const bool fp16 = detect_matrix_instructions(Element::kFp16);
  return precision == Element::kBf16 ? bf16 : fp16;
}

std::string describe_path() {
  std::string path = best_kernels().name;
  if (has_matrix_instructions(Element::kBf16)) path += ", oneDNN for bf16";
  if (has_matrix_instructions(Element::kFp16)) path += ", oneDNN for fp16";
  return path;
}

}  // namespace castwise::cpu
