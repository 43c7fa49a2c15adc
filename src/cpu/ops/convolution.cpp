#include "cpu/ops/convolution.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/constant_pad_nd.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "cpu/ops/products.h"

namespace castwise::cpu {
namespace {

// With fewer filters, or fewer values in a window, unfolding costs more than the product saves.
constexpr int64_t kLeastFilters = 32;
constexpr int64_t kLeastWindow = 32;
// Windows are unfolded in chunks that stay in L3, but are enough to repay packing the weight.
constexpr int64_t kChunkElements = 1 << 21;
constexpr int64_t kLeastChunkPositions = 512;

class Convolution {
 public:
  /// Both schemas begin with input, weight, bias, stride, padding, dilation.
  explicit Convolution(const Call& call)
      : dtype_(call.dtype),
        input_(call.args[0].toTensor()),
        weight_(call.args[1].toTensor()),
        bias_(call.args[2].isTensor() ? call.args[2].toTensor() : at::Tensor{}),
        dims_(std::max<int64_t>(weight_.dim() - 2, 0)),
        stride_(for_each_dim(call.args[3])),
        padding_(for_each_dim(call.args[4])),
        dilation_(for_each_dim(call.args[5])) {}

  Results run() {
    if (onednn_support(dtype_) == Native::kMatrixUnits || !is_valid()) return {};
    const at::Tensor out = at::detail::empty_cpu(out_sizes(), dtype_, false, memory_format());
    const at::Tensor all_windows = windows();
    const at::Tensor filters = in_window_order(weight_, 1).flatten(1);

    const int64_t per_image = out[0][0].numel();
    const int64_t positions = std::max(kChunkElements / filters.size(1), kLeastChunkPositions);
    // Images share a product only where that is free, or where one alone is too small.
    const bool joins_images = is_channels_last() || per_image < kLeastChunkPositions;
    const int64_t images = joins_images ? std::max<int64_t>(positions / per_image, 1) : 1;
    const int64_t bands = std::min(ceil_div(per_image, positions), out.size(2));
    const int64_t rows = ceil_div(out.size(2), bands);
    for (int64_t image = 0; image < out.size(0); image += images) {
      for (int64_t row = 0; row < out.size(2); row += rows) {
        multiply(filters, all_windows.slice(0, image, image + images).slice(1, row, row + rows),
                 out.slice(0, image, image + images).slice(2, row, row + rows));
      }
    }
    return {out};
  }

 private:
  c10::DimVector for_each_dim(const c10::IValue& list) const {
    c10::DimVector values = list.toDimVector();
    if (values.size() == 1) values.assign(dims_, int64_t{values[0]});
    return values;
  }

  bool is_valid() const {
    const auto all_from = [&](const c10::DimVector& values, int64_t least) {
      return std::ssize(values) == dims_ &&
             std::ranges::all_of(values, [&](int64_t value) { return value >= least; });
    };
    return dims_ >= 1 && dims_ <= 3 && input_.dim() == weight_.dim() && input_.numel() > 0 &&
           input_.size(1) == weight_.size(1) && weight_.size(0) >= kLeastFilters &&
           weight_.numel() >= weight_.size(0) * kLeastWindow &&
           (!bias_.defined() || bias_.sizes() == weight_.sizes().slice(0, 1)) &&
           all_from(stride_, 1) && all_from(padding_, 0) && all_from(dilation_, 1) &&
           c10::multiply_integers(out_sizes()) > 0;
  }

  c10::DimVector out_sizes() const {
    c10::DimVector sizes{input_.size(0), weight_.size(0)};
    for (int64_t d = 0; d < dims_; ++d) {
      const int64_t span = dilation_[d] * (weight_.size(d + 2) - 1) + 1;
      const int64_t room = input_.size(d + 2) + 2 * padding_[d] - span;
      sizes.push_back(room < 0 ? 0 : room / stride_[d] + 1);
    }
    return sizes;
  }

  /// As in PyTorch, either operand asks for channels-last.
  at::MemoryFormat memory_format() const {
    const at::MemoryFormat format = input_.suggest_memory_format();
    return format == at::MemoryFormat::Contiguous ? weight_.suggest_memory_format() : format;
  }

  bool is_channels_last() const { return memory_format() != at::MemoryFormat::Contiguous; }

  /// Within a window, the channel runs fastest if it does so in memory.
  at::Tensor in_window_order(const at::Tensor& tensor, int64_t channel_dim) const {
    return is_channels_last() ? tensor.movedim(channel_dim, -1) : tensor;
  }

  /// A view of the padded input: image, output position, then position in the window.
  at::Tensor windows() const {
    c10::DimVector pads;
    for (int64_t d = dims_ - 1; d >= 0; --d) pads.append(2, padding_[d]);
    const bool padded = std::ranges::any_of(pads, [](int64_t pad) { return pad > 0; });
    const at::Tensor source = padded ? at::constant_pad_nd(input_, pads) : input_;

    c10::DimVector sizes = out_sizes();
    sizes.erase(sizes.begin() + 1);
    sizes.append(weight_.sizes().begin() + 1, weight_.sizes().end());
    c10::DimVector strides{source.stride(0)};
    for (int64_t d = 0; d < dims_; ++d) strides.push_back(source.stride(d + 2) * stride_[d]);
    strides.push_back(source.stride(1));
    for (int64_t d = 0; d < dims_; ++d) strides.push_back(source.stride(d + 2) * dilation_[d]);
    return in_window_order(source.as_strided(sizes, strides), dims_ + 1);
  }

  /// The windows as columns. The copy, if there must be one, keeps the input's runs contiguous.
  at::Tensor unfolded(const at::Tensor& windows, int64_t depth) const {
    if (is_channels_last()) return windows.reshape({-1, depth}).t();
    c10::DimVector window_first;
    for (int64_t d = 0; d < windows.dim(); ++d) {
      window_first.push_back((d + dims_ + 1) % windows.dim());
    }
    return windows.permute(window_first).reshape({depth, -1});
  }

  void multiply(const at::Tensor& filters, const at::Tensor& windows, const at::Tensor& out) const {
    const TensorProduct product{dtype_, filters, unfolded(windows, filters.size(1)),
                                bias_.defined() ? bias_.unsqueeze(1) : bias_};
    const at::Tensor by_filter = out.transpose(0, 1);
    if (at::detail::computeStride(by_filter.sizes(), by_filter.strides(), product.sizes())) {
      product.write_to(by_filter.view(product.sizes()));
    } else {
      by_filter.copy_(product.compute().view(by_filter.sizes()));
    }
  }

  at::ScalarType dtype_;
  at::Tensor input_;
  at::Tensor weight_;
  at::Tensor bias_;
  int64_t dims_;
  c10::DimVector stride_;
  c10::DimVector padding_;
  c10::DimVector dilation_;
};

}  // namespace

Results convolution(const Call& call) {
  const bool transposed = call.args[6].toBool();
  const int64_t groups = call.args[8].toInt();
  return transposed || groups != 1 ? Results{} : Convolution(call).run();
}

Results conv_nd(const Call& call) {
  const int64_t groups = call.args[6].toInt();
  return groups != 1 ? Results{} : Convolution(call).run();
}

}  // namespace castwise::cpu
