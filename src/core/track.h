#pragma once

#include <cstdint>

#include "farspan/tensor.h"

namespace farspan {

// What a model keeps of each token in one layer: a key and a value per head.
struct TrackSpec {
  int64_t heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  // Optional f32 [heads, key_width] of powers of two. A back end that rounds keys divides them by these
  // first, and multiplies queries by them, so that an outlier channel does not crowd out the others.
  Tensor key_balance{};
};

}  // namespace farspan
