#include "sampling/score_row.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>

#include "core/integers.h"

namespace farspan {
namespace {

// Four lanes are in the baseline of both x86-64 and AArch64, so a draw is the same on every processor.
using Floats = float __attribute__((vector_size(16)));
using Integers = uint32_t __attribute__((vector_size(16)));

constexpr int64_t kLanes = 4;
constexpr int64_t kBlock = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

Floats load(const float* source) {
  Floats lanes;
  std::memcpy(&lanes, source, sizeof(lanes));
  return lanes;
}

// Keeps `best` where `lanes` is NaN.
Floats larger(Floats lanes, Floats best) { return lanes > best ? lanes : best; }

// Returns 2^x for x <= 0, to 3e-7. It returns zero for NaN and where the result would be subnormal.
Floats exp2_or_zero(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  const auto counts = x > -125.0F;
  x = counts ? x : Floats{};
  const Floats shifted = x + kRounder;
  const Floats y = (x - (shifted - kRounder)) * kLn2;
  const Floats y2 = y * y;
  const Floats high = (1.0F / 24 + y * (1.0F / 120)) + y2 * (1.0F / 720);
  const Floats series = (1.0F + y) + y2 * ((0.5F + y * (1.0F / 6)) + y2 * high);
  const Integers scaled = std::bit_cast<Integers>(series) + (std::bit_cast<Integers>(shifted) << 23);
  return counts ? std::bit_cast<Floats>(scaled) : Floats{};
}

// Calls visit(index, scores) for each block, the last one padded with minus infinity. A visit takes about as
// long as `cost` copies of its block.
template <class Visit>
void for_each_block(ThreadPool& pool, std::span<const float> scores, int64_t cost, Visit visit) {
  const int64_t whole = std::ssize(scores) / kBlock;
  pool.for_each(whole, cost * kBlock, [&](int64_t block) { visit(block, &scores[block * kBlock]); });
  if (std::ssize(scores) == whole * kBlock) return;
  std::array<float, kBlock> padded{};
  padded.fill(-kInfinity);
  std::ranges::copy(scores.subspan(whole * kBlock), padded.begin());
  visit(whole, padded.data());
}

// No value is larger than the bound of its block.
std::vector<Candidate> gather(std::span<const float> values, std::span<const float> bounds, float threshold) {
  std::vector<Candidate> found;
  for (int64_t block = 0; block < std::ssize(bounds); ++block) {
    if (bounds[block] < threshold) continue;
    for (int64_t i = block * kBlock; i < std::min((block + 1) * kBlock, std::ssize(values)); ++i) {
      if (values[i] >= threshold) found.push_back({static_cast<Token>(i), values[i]});
    }
  }
  return found;
}

// Returns the index at which the running sum passes `mass`, and subtracts the sum before it from `mass`. If
// rounding leaves some mass over, returns the last index with any weight.
int64_t walk(std::span<const float> weights, double& mass) {
  int64_t last = 0;
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    if (weights[i] == 0) continue;
    if (mass < weights[i]) return i;
    mass -= weights[i];
    last = i;
  }
  mass = kInfinity;
  return last;
}

}  // namespace

void ScoreRow::assign(std::span<const float> scores) {
  scores_ = scores;
  block_maxima_.resize(ceil_div(std::ssize(scores), kBlock));
  for_each_block(*pool_, scores, 1, [&](int64_t block, const float* values) {
    Floats even = Floats{} - kInfinity;
    Floats odd = even;
    for (int64_t i = 0; i < kBlock; i += 2 * kLanes) {
      even = larger(load(values + i), even);
      odd = larger(load(values + i + kLanes), odd);
    }
    const Floats best = larger(even, odd);
    block_maxima_[block] = std::max(std::max(best[0], best[1]), std::max(best[2], best[3]));
  });
  max_ = std::ranges::max(block_maxima_);
}

Token ScoreRow::best() const {
  const int64_t block = std::ranges::find(block_maxima_, max_) - block_maxima_.begin();
  const auto found = std::find(scores_.begin() + block * kBlock, scores_.end(), max_);
  return found == scores_.end() ? 0 : static_cast<Token>(found - scores_.begin());
}

std::vector<Candidate> ScoreRow::top(int64_t count) const {
  if (count == 0) return {};
  // At least `count` scores reach the maximum of the count-th best block.
  float threshold = -kInfinity;
  if (count <= std::ssize(block_maxima_)) {
    std::vector<float> maxima(count);
    std::ranges::partial_sort_copy(block_maxima_, maxima, std::greater());
    threshold = maxima.back();
  }
  std::vector<Candidate> found = gather(scores_, block_maxima_, threshold);
  if (count < std::ssize(found)) {
    std::nth_element(found.begin(), found.begin() + count, found.end());
    found.resize(count);
  }
  std::sort(found.begin(), found.end());
  return found;
}

double ScoreRow::weigh(double temperature) {
  const auto scale = static_cast<float>(
      std::min<double>(std::numbers::log2e / temperature, std::numeric_limits<float>::max()));
  block_sums_.resize(block_maxima_.size());
  weights_.resize(block_maxima_.size() * kBlock);
  for_each_block(*pool_, scores_, 4,
                 [&, max = max_, weights = weights_.data()](int64_t block, const float* values) {
                   Floats sum{};
                   for (int64_t i = 0; i < kBlock; i += kLanes) {
                     const Floats lanes = exp2_or_zero((load(values + i) - max) * scale);
                     std::memcpy(weights + block * kBlock + i, &lanes, sizeof(lanes));
                     sum += lanes;
                   }
                   block_sums_[block] = (sum[0] + sum[1]) + (sum[2] + sum[3]);
                 });
  return std::accumulate(block_sums_.begin(), block_sums_.end(), 0.0);
}

std::vector<Candidate> ScoreRow::at_least(float threshold) const {
  return gather(weights_, block_sums_, std::max(threshold, std::numeric_limits<float>::min()));
}

Token ScoreRow::at_mass(double mass) const {
  const int64_t start = walk(block_sums_, mass) * kBlock;
  return static_cast<Token>(start + walk(std::span(weights_).subspan(start, kBlock), mass));
}

}  // namespace farspan
