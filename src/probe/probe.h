// Watches a model run, first in fp32 and then under autocast, from a dispatch key above autocast.
#pragma once

#include <functional>
#include <memory>

#include "castwise/export.h"
#include "probe/report.h"

namespace castwise::probe {

enum class Run : uint8_t {
  kFp32,
  kAutocast,
  /// Measures nothing, and only takes back the writes.
  kUnmeasured,
};

/// A set-up call, like `install`, that a probe needs. It does nothing the second time.
CASTWISE_API void register_fallback();

/// One at a time in a process.
class CASTWISE_API Probe {
 public:
  /// `locate` names the user's line that is running.
  explicit Probe(std::function<std::string()> locate);
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;
  ~Probe();

  /// Watches this thread, and the backward passes that it starts.
  void start(Run run);
  void stop();
  /// Restores every tensor that was there before `start`, and returns whether any needed it.
  bool undo();

  /// These ignore other threads, which may be running the same model.
  void enter_module(const std::string& name);
  void leave_module();

  Report report() const;

  class Recorder;

 private:
  std::unique_ptr<Recorder> recorder_;
};

}  // namespace castwise::probe
