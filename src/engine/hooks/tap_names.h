#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/model.h"

namespace farspan {

constexpr std::string_view kLogitsTap = "logits";
constexpr std::string_view kDraftLogitsTap = "draft_logits";

// A tap whose name is "layers.LAYER.STAGE".
struct LayerTap {
  static std::optional<LayerTap> parse(std::string_view name);
  std::string name() const;

  int64_t layer = 0;
  std::string_view stage;
};

inline bool is_tap(std::string_view name) { return LayerTap::parse(name) || name == kLogitsTap; }

// Returns the matching taps in forward order. A pattern is globs with commas between, each for whole names or
// for stages of any layer. Refuses a glob that matches nothing.
std::vector<std::string> match_taps(const ModelSpec& spec, std::string_view pattern);

}  // namespace farspan
