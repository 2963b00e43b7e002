#pragma once

#include "checkpoint/config.h"
#include "models/weights.h"

namespace farspan {

// Refuses any quantisation but FP8 in tiles of 128 by 128, with or without FP4 experts.
WeightFormats read_weight_formats(const Config& config);

}  // namespace farspan
