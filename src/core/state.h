#pragma once

// Recurrent state. A slot holds one sequence's state in every state track. A step reads one slot and writes
// another, so abandoning it undoes nothing.

#include <cstdint>
#include <string_view>
#include <vector>

namespace farspan {

using SlotId = int32_t;

// A state track: float32 values of one layer that each token overwrites.
struct StateSpec {
  std::string_view name;
  int64_t values = 0;
  // Drafts may be rejected, so the state stops before them. Each leaves so many values after it, with which
  // the next step brings it up to date.
  int64_t draft_values = 0;
};

// What a step does with one sequence's state.
struct StateMove {
  SlotId from = -1;      // -1 at the start of a sequence, where the state is zeros
  int32_t accepted = 0;  // So many of the drafts in `from` come before the step's tokens.
  SlotId to = 0;
  int32_t drafts = 0;  // So many of the step's last tokens are drafts.
};

struct StateTable {
  std::vector<StateMove> moves;   // [S]
  std::vector<SlotId> snapshots;  // [T]: a slot that also gets the state after that token, or -1
};

}  // namespace farspan
