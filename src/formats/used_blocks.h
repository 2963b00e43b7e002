#pragma once

#include "formats/weight.h"

namespace farspan {

// `weight` has rows of blocks and a column_order. Returns the same matrix without the blocks in which it has
// no column, so that a rank multiplies only its own. The result owns its column_order.
Weight without_unused_blocks(const Weight& weight);

}  // namespace farspan
