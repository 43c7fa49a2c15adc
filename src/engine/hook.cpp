#include "engine/hook.h"

#include "engine/apply.h"

namespace castwise::engine {

Hook::Hook(const c10::OperatorHandle& op) {
  for (const AutocastDevice device : autocast_devices()) {
    registrations_.emplace_back(
        op, device.key,
        [this, device, displaced = dispatch::current_kernel(op, device.key)](
            const c10::OperatorHandle& called, c10::DispatchKeySet keys, dispatch::Stack& stack) {
          const std::shared_ptr<const CastPlan> current = plan();
          // A notebook may define a custom op again, with other arguments.
          if (current && current->argument_count == called.schema().arguments().size() &&
              current->result_count == called.schema().returns().size()) {
            apply(*current, device, called, keys, stack);
          } else {
            displaced(called, keys, stack);
          }
        });
  }
}

void Hook::set_plan(std::shared_ptr<const CastPlan> plan) {
  const std::scoped_lock lock(mutex_);
  plan_.swap(plan);
}

std::shared_ptr<const CastPlan> Hook::plan() const {
  const std::scoped_lock lock(mutex_);
  return plan_;
}

}  // namespace castwise::engine
