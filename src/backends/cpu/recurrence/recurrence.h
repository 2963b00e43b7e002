#pragma once

#include "backends/cpu/runtime/context.h"
#include "ops/recurrence.h"

namespace farspan::cpu {

// RecurrentOps describes these.
void convolve(Context& context, const Tensor& x, const Tensor& taps, const States& states, const Tensor& out);
void delta_rule(Context& context, const DeltaInputs& inputs, const States& states, const Tensor& out);

}  // namespace farspan::cpu
