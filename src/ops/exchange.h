#pragma once

#include <cstdint>

#include "core/sharding.h"

namespace farspan {

// Moves floats between the memories in which the ranks' ops compute. It adds nothing, since neither MPI nor
// NCCL promises an order of summation. Every rank makes the same calls, which are queued as ops are.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual Sharding sharding() const = 0;
  // all[r] = rank r's `own`, each of `count` floats. `own` may be this rank's part of `all`.
  virtual void all_gather(const float* own, float* all, int64_t count) = 0;
  // to[r] = rank r's from[this rank], each of `count` floats.
  virtual void all_to_all(const float* from, float* to, int64_t count) = 0;
};

// Whether each rank adds up only its slice of a sum [tokens, width]. That takes a second exchange, but moves
// 2 / ranks of the bytes. Both ways give the same bits.
constexpr bool sums_by_slices(int64_t tokens, int64_t width, int64_t ranks) {
  return width % ranks == 0 && tokens * width * ranks > int64_t{1} << 16;
}

// Returns the bytes that each rank sends for one token of such a sum.
constexpr int64_t sum_bytes_sent(int64_t tokens, int64_t width, int64_t ranks) {
  return (sums_by_slices(tokens, width, ranks) ? 2 * width / ranks : width) * (ranks - 1) *
         int64_t{sizeof(float)};
}

}  // namespace farspan
