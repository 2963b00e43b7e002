#pragma once

#include <span>
#include <string>

#include "engine/hooks/watch.h"
#include "models/model.h"
#include "parallel/process_group.h"
#include "scheduler/scheduler.h"

namespace farspan {

// Shows the values of one step to hooks, and puts their patches back. Rank 0's hooks see each value whole.
// Those of the other ranks only name the same taps.
class StepTaps {
 public:
  StepTaps(const StepPlan& plan, const Watch& watch, const ModelSpec& spec, Device* device,
           ProcessGroup& process_group)
      : plan_(plan),
        hooks_(watch.hooks),
        non_finite_(watch.non_finite),
        spec_(spec),
        device_(device),
        process_group_(process_group) {}

  static bool is_hooked(const Hooks::List& hooks, std::string_view name);
  // Shows a value that nothing reads afterwards, and so refuses a patch.
  static void show_derived(const Hooks::List& hooks, const Tap& tap);

  // Returns the batch's tokens that a tap would show: none, unless it is hooked.
  std::vector<int32_t> shown_tokens(int64_t layer, const TapPoint& point) const;
  void show_layer(int64_t layer, const TapPoint& point, std::span<const Tensor> parts);
  bool shows_logits() const;
  // Shows the logits of some rows of the batch, which lie on the host, and returns whether they were patched.
  // Only rank 0 calls it.
  bool show_logits(std::span<const int32_t> tokens, const Tensor& logits) const;
  // After such a patch, the step's cache rows no longer follow from its tokens.
  bool patched_a_layer() const { return patched_a_layer_; }

 private:
  // `value` is dense, with a row for each of the batch's `tokens`. Returns whether it was patched.
  bool call_hooks(const std::string& name, const TapPoint& point, const Tensor& value,
                  std::span<const int32_t> tokens) const;

  const StepPlan& plan_;
  const Hooks::List& hooks_;
  NonFiniteRows* non_finite_;
  const ModelSpec& spec_;
  Device* device_;
  ProcessGroup& process_group_;
  bool patched_a_layer_ = false;
};

}  // namespace farspan
