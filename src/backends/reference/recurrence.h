#pragma once

#include "ops/recurrence.h"

namespace farspan::reference {

// RecurrentOps describes these.
void convolve(const Tensor& x, const Tensor& taps, const States& states, const Tensor& out);
void delta_rule(const DeltaInputs& inputs, const States& states, const Tensor& out);
void gate(const Tensor& x, const Tensor& gates, Gate kind);

}  // namespace farspan::reference
