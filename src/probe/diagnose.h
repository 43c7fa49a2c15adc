#pragma once

#include <map>

#include "probe/report.h"
#include "probe/statistics.h"

namespace castwise::probe {

/// The fp32 run's gradients, for those that are fp16 under autocast.
struct Gradients {
  void add(size_t module, const Binades& binades);

  std::map<size_t, Binades> by_module;
};

/// The share that fp16 flushes to zero under a loss scale of 2^`exponent`.
double underflowing_share(const Binades& binades, int exponent = 0);

/// Fills in all of a report but its ops and the names and parents of its modules.
void diagnose(Report& report, const Gradients& gradients);

}  // namespace castwise::probe
