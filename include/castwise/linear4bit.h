#pragma once

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include <optional>
#include <string>

#include "castwise/export.h"

namespace castwise {

/// The arguments and defaults of bitsandbytes' layer, and the block size.
struct Linear4bitOptions {
  Linear4bitOptions(int64_t in_features, int64_t out_features)
      : in_features_(in_features), out_features_(out_features) {}

  TORCH_ARG(int64_t, in_features);
  TORCH_ARG(int64_t, out_features);
  TORCH_ARG(bool, bias) = true;
  /// If empty: the region's dtype, or outside a region the input's.
  TORCH_ARG(std::optional<at::ScalarType>, compute_dtype);
  TORCH_ARG(bool, compress_statistics) = true;
  /// "fp4" or "nf4".
  TORCH_ARG(std::string, quant_type) = "fp4";
  TORCH_ARG(at::ScalarType, quant_storage) = at::kByte;
  TORCH_ARG(int64_t, blocksize) = 64;
};

/// A linear layer whose frozen weight takes 4 bits an element. It starts with torch::nn::Linear's
/// random weight, quantised. Bad arguments and archives throw c10::ValueError.
class CASTWISE_API Linear4bitImpl : public torch::nn::Cloneable<Linear4bitImpl> {
 public:
  Linear4bitImpl(int64_t in_features, int64_t out_features)
      : Linear4bitImpl(Linear4bitOptions(in_features, out_features)) {}
  explicit Linear4bitImpl(Linear4bitOptions given);

  /// The output has the input's dtype outside a region, and the compute dtype inside.
  at::Tensor forward(const at::Tensor& input);

  /// Replaces the weight by `dense`, of shape [out_features, in_features].
  void quantize(const at::Tensor& dense);
  at::Tensor dequantize(at::ScalarType dtype = at::kFloat) const;

  /// A dtype reaches only the bias.
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::ScalarType dtype, bool non_blocking = false) override;
  using Module::to;

  /// An archive brings its own quant_type, blocksize, nesting and storage type.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  Linear4bitOptions options;
  at::Tensor bias;

 private:
  /// The packed weight and its scales, which are the module's buffers.
  std::vector<at::Tensor> parts_;

  void adopt(const std::vector<at::Tensor>& parts);
};

TORCH_MODULE(Linear4bit);

}  // namespace castwise
