#pragma once

// How long a model's tokens would take on this machine's CPU, without its weights.

#include "farspan/footprint.h"
#include "plan/plan.h"

namespace farspan {

// Times the plan's kernels on made-up matrices and pages, and scales that by the model's counted work.
TokenTimes time_tokens(const Plan& plan, const ModelSpec& spec);

}  // namespace farspan
