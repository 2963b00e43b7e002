#pragma once

// What llama.cpp's converter does to a tensor besides renaming it, and how that is undone.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/settings.h"

namespace farspan {

// How the rows or the columns of a tensor have been moved.
enum class GgufOrder : uint8_t {
  kept,
  rope_pairs,  // in each head of width D, place i + j * D / 2 has gone to 2 * i + j
  // Of linear attention's value heads, which end the axis, number g * r + j has gone to j * Hk + g, where
  // each of the Hk key heads has r. A head takes one place, or one for each of its channels.
  tiled_heads,
  tiled_channels,
};

// It applies to the tensors whose names begin so, after their layer's.
struct GgufEdit {
  enum class Values : uint8_t { kept, plus_one, negated_exp };
  // The axis of length 1 that a file may lack: [1, D] becomes [D], and [C, 1, K] becomes [C, K].
  enum class Squeezed : uint8_t { none, first, second };

  std::string_view name{};
  GgufOrder rows = GgufOrder::kept;
  GgufOrder columns = GgufOrder::kept;
  Values values = Values::kept;
  Squeezed squeezed = Squeezed::none;
};

// Returns the first edit that applies to `name`, less any order that moves nothing in this model.
GgufEdit edit_of(std::span<const GgufEdit> edits, std::string_view name, const GgufSettings& settings);
// Whether an axis of this length has the heads that `order` moves.
bool holds_heads(GgufOrder order, int64_t length, const GgufSettings& settings);
// For each of transformers' places along an axis, where the file has it.
std::vector<int32_t> stored_places(GgufOrder order, int64_t length, const GgufSettings& settings);
void restore_values(GgufEdit::Values edit, std::span<float> values);

}  // namespace farspan
