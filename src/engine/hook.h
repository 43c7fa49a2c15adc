// One op's kernels on all the autocast keys.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "dispatch/registration.h"
#include "engine/cast_plan.h"

namespace castwise::engine {

/// Creating and destroying a hook are set-up calls. Changing its plan is safe at any time.
class Hook {
 public:
  explicit Hook(const c10::OperatorHandle& op);
  Hook(const Hook&) = delete;
  Hook& operator=(const Hook&) = delete;
  ~Hook() = default;

  /// Without a plan, the hook passes calls on to whatever it displaced.
  void set_plan(std::shared_ptr<const CastPlan> plan);

 private:
  std::shared_ptr<const CastPlan> plan_for(const c10::OperatorHandle& op) const;
  mutable std::mutex mutex_;
  std::shared_ptr<const CastPlan> plan_;
  std::vector<dispatch::Registration> registrations_;
};

}  // namespace castwise::engine
