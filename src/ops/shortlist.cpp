#include "ops/shortlist.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>

namespace farspan {
namespace {

constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();

// Converts between the bits of floats and integers of the same order, either way.
int32_t mirrored(int32_t bits) { return bits ^ ((bits >> 31) & kLargest); }

}  // namespace

Shortlist::Shortlist(Arena& memory, int64_t k)
    : k_(k),
      capacity_(2 * k + 256),
      scores_(memory.array<int32_t>(capacity_)),
      rows_(memory.array<int32_t>(capacity_)),
      spare_(memory.array<int32_t>(capacity_)) {
  clear();
}

void Shortlist::clear() {
  size_ = 0;
  bar_ = std::numeric_limits<int32_t>::min();
}

inline void Shortlist::offer(float score, int32_t row) {
  // Adding zero makes the two zeros one.
  const int32_t ordered = std::isnan(score) ? kLargest : mirrored(std::bit_cast<int32_t>(score + 0.0F));
  if (ordered <= bar_) return;
  scores_[size_] = ordered;
  rows_[size_] = row;
  if (++size_ == capacity_) keep_best();
}

void Shortlist::offer(std::span<const float> scores, int32_t first_row) {
  for (const float score : scores) offer(score, first_row++);
}

void Shortlist::offer(const TopK& topk, int64_t token) {
  const int32_t* rows = topk.rows.at<int32_t>(token);
  const float* scores = topk.scores.at<float>(token);
  for (int64_t i = 0; i < k_ && rows[i] >= 0; ++i) offer(scores[i], rows[i]);
}

void Shortlist::store(const TopK& topk, int64_t token) {
  keep_best();
  std::fill_n(std::copy_n(rows_, size_, topk.rows.at<int32_t>(token)), k_ - size_, -1);
  std::transform(scores_, scores_ + size_, topk.scores.at<float>(token),
                 [](int32_t ordered) { return std::bit_cast<float>(mirrored(ordered)); });
}

void Shortlist::keep_best() {
  if (size_ <= k_) return;
  std::copy_n(scores_, size_, spare_);
  std::nth_element(spare_, spare_ + k_ - 1, spare_ + size_, std::greater());
  const int32_t bar = bar_ = spare_[k_ - 1];
  int64_t ties = std::count(spare_, spare_ + k_, bar);
  for (int64_t i = 0, kept = 0; kept < k_; ++i) {
    const int32_t score = scores_[kept] = scores_[i];
    rows_[kept] = rows_[i];
    kept += score == bar ? int{ties-- > 0} : int{score > bar};
  }
  size_ = k_;
}

}  // namespace farspan
