// One call of an op, as a probe sees it: before autocast.
#pragma once

#include <vector>

#include "dispatch/registration.h"

namespace castwise::probe {

using Tensors = std::vector<at::Tensor>;

Tensors tensors_in(std::span<const c10::IValue> values);

/// Where an op's arguments are written to, whether or not its schema says so.
std::vector<size_t> written_arguments(const c10::FunctionSchema& schema);

/// Runs an op again in fp32, on the inputs and with the random numbers that it had.
class Replay {
 public:
  /// Before the op runs.
  Replay(const c10::OperatorHandle& op, std::span<const c10::IValue> args);

  /// Its outputs. Empty if it cannot be run again.
  Tensors run();

 private:
  const c10::OperatorHandle& op_;
  dispatch::Stack args_;
  std::optional<at::Generator> generator_;
  at::Tensor random_state_;
  bool is_possible_ = true;
};

/// The results of a call, or if it has none the tensors that it writes to.
Tensors outputs_of(const c10::FunctionSchema& schema, std::span<const c10::IValue> args,
                   std::span<const c10::IValue> results);

/// Roughly, for an op with the rule `lower`.
int64_t multiply_adds(const c10::FunctionSchema& schema, const Tensors& inputs,
                      const at::Tensor& result);

}  // namespace castwise::probe
