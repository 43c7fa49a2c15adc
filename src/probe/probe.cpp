#include "probe/probe.h"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>

#include "engine/tensors.h"
#include "probe/recorder.h"

namespace castwise::probe {
namespace {

/// PyTorch sets this key aside for a mode above autocast and autograd, and gives it no kernel.
constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

std::atomic<Probe::Recorder*> active{nullptr};

/// The call that this thread is in, if any.
thread_local Inside* current = nullptr;

/// A call made by a call that is recorded: one of the engine's casts, or a part of the op.
void run_inner(const c10::OperatorHandle& op, c10::DispatchKeySet keys, dispatch::Stack& stack) {
  Inside& inside = *current;
  const bool is_to = op.schema().name() == "aten::to" || op.schema().name() == "aten::_to_copy";
  const at::Tensor source =
      is_to ? dispatch::arguments(stack, op.schema().arguments().size())[0].toTensor()
            : at::Tensor{};
  {
    const c10::impl::ExcludeDispatchKeyGuard unwatched(kKey);
    dispatch::fall_through(op, kKey, keys, stack);
  }
  for (const at::Tensor& result :
       tensors_in(dispatch::arguments(stack, op.schema().returns().size()))) {
    inside.is_low |= engine::is_16_bit(result.scalar_type()) && !is_to;
    if (is_to && source.is_floating_point() && source.dim() > 0 &&
        result.scalar_type() != source.scalar_type()) {
      ++inside.casts;
      inside.cast_bytes += result.numel() * (source.element_size() + result.element_size());
    }
  }
}

void watch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, dispatch::Stack* stack) {
  if (current != nullptr) return run_inner(op, keys, *stack);
  Probe::Recorder* recorder = active;
  if (recorder == nullptr) return dispatch::fall_through(op, kKey, keys, *stack);

  const c10::impl::LocalDispatchKeySet callers = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ExcludeDispatchKeyGuard unwatched(kKey);
  recorder->record(op, *stack, [&] {
    Inside inside;
    const c10::impl::ForceDispatchKeyGuard watched(callers);
    const auto leave = c10::make_scope_exit([] { current = nullptr; });
    current = &inside;
    dispatch::fall_through(op, kKey, keys, *stack);
    return inside;
  });
}

}  // namespace

void register_fallback() {
  [[maybe_unused]] static const auto* fallback = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "_", kKey, "castwise", 0);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<watch>());
    return library;
  }();
}

Probe::Probe(std::function<std::string()> locate)
    : recorder_(std::make_unique<Recorder>(std::move(locate))) {}

Probe::~Probe() {
  Recorder* own = recorder_.get();
  active.compare_exchange_strong(own, nullptr);
}

void Probe::start(Run run) {
  Recorder* none = nullptr;
  TORCH_CHECK(active.compare_exchange_strong(none, recorder_.get()),
              "castwise: another explain or tune is running; they run one at a time");
  recorder_->start(run);
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

void Probe::stop() {
  c10::impl::tls_set_dispatch_key_included(kKey, false);
  active = nullptr;
}

bool Probe::undo() { return recorder_->undo(); }

void Probe::enter_module(const std::string& name) {
  if (c10::impl::tls_is_dispatch_key_included(kKey)) recorder_->enter_module(name);
}

void Probe::leave_module() {
  if (c10::impl::tls_is_dispatch_key_included(kKey)) recorder_->leave_module();
}

Report Probe::report() const { return recorder_->report(); }

}  // namespace castwise::probe
