// Turns the calls that a probe sees into the ops of a report.
#pragma once

#include <mutex>
#include <unordered_map>

#include "probe/call.h"
#include "probe/diagnose.h"
#include "probe/probe.h"
#include "probe/undo_log.h"

namespace castwise::probe {

/// What went on inside a call.
struct Inside {
  int64_t casts = 0;
  int64_t cast_bytes = 0;
  bool is_low = false;
};

class Probe::Recorder {
 public:
  explicit Recorder(std::function<std::string()> locate) : locate_(std::move(locate)) {}

  void start(Run run);
  bool undo();
  void enter_module(const std::string& name);
  void leave_module();
  Report report() const;

  /// `run` makes the call, with its arguments on the stack.
  void record(const c10::OperatorHandle& op, dispatch::Stack& stack,
              const std::function<Inside()>& run);

 private:
  /// Where a call was made. Its key is the same in both runs.
  struct Site {
    size_t key = 0;
    size_t module = 0;
    std::string source;
    std::string op;
    bool is_backward = false;
  };

  struct Reference {
    Statistics statistics;
    std::unique_ptr<Binades> binades;
  };

  Site site_of(const c10::OperatorHandle& op, std::string source);
  void add_op(const c10::OperatorHandle& handle, const Site& site, const Tensors& inputs,
              const Tensors& outputs, const Tensors& replayed, Inside inside);
  void compare(Op& op, const Site& site, const Statistics& own, bool was_replayed);

  std::function<std::string()> locate_;
  std::mutex mutex_;  // The backward pass has a thread for each device.
  Run run_ = Run::kUnmeasured;
  UndoLog undo_log_;

  Report report_;
  Gradients gradients_;
  std::unordered_map<std::string, size_t> module_indices_;
  std::vector<size_t> open_modules_;
  std::unordered_map<size_t, size_t> visits_;
  std::unordered_map<size_t, Reference> references_;
  /// By the sequence number of the last autograd node that each made.
  std::map<uint64_t, Site> forward_sites_;
  /// The op that last wrote to each storage.
  std::unordered_map<const c10::StorageImpl*, size_t> writers_;
};

}  // namespace castwise::probe
