#pragma once

// Finds the rows that a batch's tokens see and write in each track.

#include <vector>

#include "cache/layout.h"
#include "cache/track_handle.h"
#include "core/batch.h"
#include "core/function_ref.h"

namespace farspan {

// Returns one for each track. `keep` copies integers to where the ops read them; tracks that are alike share
// them.
std::vector<TrackMetadata> metadata_of(const Batch& batch, const CacheLayout& layout,
                                       FunctionRef<Tensor(std::span<const int32_t>, const Shape&)> keep);

}  // namespace farspan
