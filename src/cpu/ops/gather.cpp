#include "cpu/ops/gather.h"

#include <cstring>

#include "cpu/runtime.h"

namespace castwise::cpu {
namespace {

constexpr int64_t kCopyCost = 8;  // Of one element, in multiply-adds.

struct Dim {
  int64_t size;
  int64_t stride;
};

/// Innermost first, with neighbours merged where they can be. There are at least two.
c10::SmallVector<Dim, 8> dims_of(const at::Tensor& view) {
  c10::SmallVector<Dim, 8> dims;
  for (int64_t d = view.dim() - 1; d >= 0; --d) {
    if (view.size(d) == 1) continue;
    if (!dims.empty() && view.stride(d) == dims.back().size * dims.back().stride) {
      dims.back().size *= view.size(d);
    } else {
      dims.push_back({view.size(d), view.stride(d)});
    }
  }
  while (dims.size() < 2) dims.push_back({1, 1});
  return dims;
}

/// In moves of `Move` elements, the last of which overlaps the one before.
template <int64_t Move>
void copy_contiguous(const uint16_t* source, Dim run, uint16_t* target) {
  for (int64_t i = 0; i < run.size - Move; i += Move) std::memcpy(target + i, source + i, 2 * Move);
  std::memcpy(target + run.size - Move, source + run.size - Move, 2 * Move);
}

template <int64_t Stride>
void copy_strided(const uint16_t* __restrict source, Dim run, uint16_t* __restrict target) {
  for (int64_t i = 0; i < run.size; ++i)
    target[i] = source[i * (Stride == 0 ? run.stride : Stride)];
}

template <auto CopyRun>
void copy_runs(const uint16_t* source, Dim run, Dim runs, uint16_t* target) {
  for (int64_t i = 0; i < runs.size; ++i)
    CopyRun(source + i * runs.stride, run, target + i * run.size);
}

auto copier_for(Dim run) {
  if (run.stride == 2) return copy_runs<copy_strided<2>>;
  if (run.stride != 1 || run.size < 4) return copy_runs<copy_strided<0>>;
  if (run.size >= 16) return copy_runs<copy_contiguous<16>>;
  return run.size >= 8 ? copy_runs<copy_contiguous<8>> : copy_runs<copy_contiguous<4>>;
}

}  // namespace

void gather(const at::Tensor& view, uint16_t* target) {
  const auto dims = dims_of(view);
  const auto* source = static_cast<const uint16_t*>(view.const_data_ptr());
  const auto copy_plane = copier_for(dims[0]);
  const int64_t plane_size = dims[0].size * dims[1].size;
  parallel(view.numel() / plane_size, plane_size * kCopyCost, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      int64_t offset = 0;
      int64_t rest = plane;
      for (size_t d = 2; d < dims.size(); ++d) {
        offset += rest % dims[d].size * dims[d].stride;
        rest /= dims[d].size;
      }
      copy_plane(source + offset, dims[0], dims[1], target + plane * plane_size);
    }
  });
}

}  // namespace castwise::cpu
