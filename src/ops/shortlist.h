#pragma once

#include <cstdint>
#include <span>

#include "ops/attention.h"
#include "platform/memory.h"

namespace farspan {

// The exact best k of the rows that it is offered, in memory that follows k alone. Rows come in rising order,
// and ties go to the lower one. A NaN is the best score of all, so that it is not hidden.
class Shortlist {
 public:
  Shortlist(Arena& memory, int64_t k);

  void clear();
  // The scores are those of the rows from `first_row` on.
  void offer(std::span<const float> scores, int32_t first_row);
  void offer(const TopK& topk, int64_t token);
  void store(const TopK& topk, int64_t token);

 private:
  void offer(float score, int32_t row);
  void keep_best();

  int64_t k_;
  int64_t capacity_;
  int32_t* scores_;  // each score as an integer that sorts as the float does
  int32_t* rows_;
  int32_t* spare_;
  int64_t size_ = 0;
  int32_t bar_ = 0;  // what a later row has to beat
};

}  // namespace farspan
