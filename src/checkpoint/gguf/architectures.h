#pragma once

// How llama.cpp's converter turns each family's config and tensors into a GGUF file, as tables that undo it.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/edits.h"
#include "checkpoint/gguf/parts.h"

namespace farspan {

// A key, after the architecture's name, that is one setting of config.json.
struct GgufKeyRule {
  std::string_view key;
  std::string_view setting{};   // empty for a key that has no effect
  std::string_view fallback{};  // JSON, for a key that is absent or zero
};

// Which rows of a stored tensor are meant.
enum class GgufRows : uint8_t {
  all,
  queries,
  keys,
  values,
  first_half,
  second_half,
  convolved,  // linear attention's queries, keys and values
  gates,      // and what follows them
};

// In a layer, the names follow "blk.N." and "model.layers.N.". A star stands for the number of an expert, and
// the stored tensor then has them all along its first axis. A matrix may have a NAME.scale beside it.
struct GgufTensorRule {
  std::string_view stored;
  std::string_view name{};  // empty for a tensor that has no effect on text
  GgufRows rows = GgufRows::all;
};

// The settings that follow from several keys, or from tensors, are worked out by kind of attention.
enum class GgufAttention : uint8_t { grouped, hybrid, latent, compressed };

// The block for multi-token prediction, which follows the layers and has a layer's tensors too.
struct GgufDraftHead {
  std::span<const GgufTensorRule> tensors{};
  // What those names follow, and what the layer's follow. Both are empty if it is named like a layer.
  std::string_view prefix{};
  std::string_view layer_prefix{};
};

struct GgufArchitecture {
  bool passes_over(std::string_view key_or_tensor) const;

  std::string_view name;
  std::string_view model_type;
  GgufAttention attention;
  std::vector<std::span<const GgufKeyRule>> keys;
  std::vector<std::span<const GgufTensorRule>> outer_tensors;
  std::vector<std::span<const GgufTensorRule>> layer_tensors;
  std::span<const GgufEdit> edits{};
  GgufDraftHead draft_head{};
  // A layer with linear attention looks here first.
  std::vector<std::span<const GgufTensorRule>> linear_tensors{};
  // Keys and tensors whose names begin so have no effect on text.
  std::span<const std::string_view> passed_over{};
};

// Refuses an architecture that is not implemented.
const GgufArchitecture& architecture_of(const GgufModel& model);

}  // namespace farspan
