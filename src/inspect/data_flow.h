#pragma once

// The order of a forward pass's stages, and which of them each is computed from.

#include <cstdint>
#include <string_view>
#include <tuple>

namespace farspan {

// The recurrent state of linear attention. It takes no patch, and only some tokens have a row.
constexpr std::string_view kStateStage = "state";

// Whether only a layer with linear attention has this stage.
bool is_of_linear_attention(std::string_view stage);

// Returns a sort key. A name that is no tap comes first, and a stage that we do not know ends its layer.
std::tuple<int64_t, int64_t, std::string_view> order_in_pass(std::string_view name);

// Whether an error in `earlier` reaches `name`, directly or through other stages. `earlier` is a tap that
// comes earlier in the pass, or a weight of a raw folder.
bool follows_from(std::string_view name, std::string_view earlier);

}  // namespace farspan
