#pragma once

#include <span>
#include <string>

#include "engine/hooks.h"
#include "engine/runner.h"

namespace farspan {

// Shows the values of one step to hooks, and puts their patches back.
class StepTaps {
 public:
  StepTaps(const Plan& plan, const Hooks::List& hooks, Device* device)
      : plan_(plan), hooks_(hooks), device_(device) {}

  // Empty if there is no hook.
  Watch watch();
  // If so, the step's cache rows no longer follow from its tokens.
  bool patched_a_layer() const { return patched_a_layer_; }

 private:
  bool is_hooked(const std::string& name) const;
  void show_layer(int64_t layer, const TapPoint& point, std::span<const Tensor> parts);
  // Row `rows[i]` of the parts is that of the batch's token `tokens[i]`. Returns whether it was patched.
  bool show(const std::string& name, const TapPoint& point, Device* device, std::span<const Tensor> parts,
            std::span<const int32_t> rows, std::span<const int32_t> tokens) const;

  const Plan& plan_;
  const Hooks::List& hooks_;
  Device* device_;
  bool patched_a_layer_ = false;
};

}  // namespace farspan
