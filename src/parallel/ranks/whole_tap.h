#pragma once

// These functions assemble sharded values on rank 0. Every rank must call them.

#include <span>
#include <vector>

#include "core/function_ref.h"
#include "engine/hooks/tap_names.h"
#include "models/model.h"
#include "parallel/process_group.h"

namespace farspan {

// `own` is dense [rows, this rank's shard of the vocabulary]. Gives rank 0 [rows, vocab_size].
std::vector<float> whole_logits(ProcessGroup& process_group, const Tensor& own, int64_t vocab_size);

// `own` is a dense copy of the tap's `parts`, side by side. Rank 0 calls `show` with the whole value. If that
// patches it, every rank's `own` changes with it, and all return true.
bool show_whole(ProcessGroup& process_group, const ModelSpec& spec, const LayerTap& tap,
                std::span<const Tensor> parts, const Tensor& own, FunctionRef<bool(const Tensor&)> show);

}  // namespace farspan
