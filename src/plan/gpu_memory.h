#pragma once

// A plan's second step on a GPU. Libraries and padding take memory that a spec does not show, so the budget
// follows from what is measured once the weights are loaded.

#include <cstdint>

#include "ops/device.h"
#include "plan/plan.h"

namespace farspan {

struct GpuMemory {
  DeviceInfo before_weights;
  DeviceInfo after_weights;
  int64_t host_memory = 0;  // bytes that are available to this rank afterwards
};

// Throws OutOfDeviceMemory if the weights cannot fit, before any is read.
void check_weights_fit(const Plan& plan, const ModelSpec& spec, const DeviceInfo& gpu);

MemoryBudget gpu_budget(const Plan& plan, const ModelSpec& spec, const GpuMemory& measured);

}  // namespace farspan
