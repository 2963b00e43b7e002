// index_topk. Fixed point ranks all the keys, and float32 settles those near the k-th.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/error.h"
#include "library/arguments.h"
#include "library/call.h"
#include "library/sources.h"

namespace farspan {

using namespace library;

namespace {

// Keys so many ranks either side of the cut are scored again.
constexpr int64_t kMargin = 32;
// The keys beyond those are taken to err by at most this many times the largest error seen among them.
constexpr float kErrorFactor = 4;

// Of one run of tokens.
class Selection {
 public:
  Selection(const Call& call, const Tensor& q, const Tensor& weights, const Source& source, const Tensor& out)
      : call_(call), q_(call.widened(q)), weights_(call.widened(weights)), source_(source), out_(out) {}

  void in_float32() const {
    Source source = source_;
    source.exact = true;
    const Ranking best = rank(source, k());
    for (int64_t t = 0; t < tokens(); ++t) {
      if (count(t) > 0) std::copy_n(best.rows.at<int32_t>(t), k(), out_.at<int32_t>(t));
    }
  }

  void in_fixed_point() const {
    const Ranking rough = rank(source_, k() + kMargin);
    std::vector<Band> bands(tokens());
    Source near = source_;
    near.exact = true;
    near.indices = call_.memory.tensor({tokens(), 2 * kMargin}, DType::i32);
    for (int64_t t = 0; t < tokens(); ++t) {
      int32_t* list = near.indices.at<int32_t>(t);
      std::fill_n(list, 2 * kMargin, -1);
      if (count(t) > k()) bands[t] = band_of(rough, t);
      for (const int32_t slot : bands[t].slots) *list++ = *rough.rows.at<int32_t>(t, slot);
    }
    const Ranking rescored = rank(near, 2 * kMargin);

    for (int64_t t = 0; t < tokens(); ++t) {
      const bool settled = count(t) <= k() || settle(bands[t], rough, rescored.scores.at<float>(t), t);
      if (!settled) continue;
      const std::span rows(rough.rows.at<int32_t>(t), k() + kMargin);
      std::ranges::copy_if(rows, out_.at<int32_t>(t), [](int32_t row) { return row >= 0; });
      *source_.ranges.at<int32_t>(t, 1) = 0;
    }
    in_float32();
  }

 private:
  // The slots of a ranking that are near the cut, ascending.
  struct Band {
    std::vector<int32_t> slots;
    int64_t wanted = 0;  // of them
  };

  int64_t tokens() const { return out_.shape[0]; }
  int64_t k() const { return out_.shape[1]; }
  int64_t count(int64_t t) const { return *source_.ranges.at<int32_t>(t, 1); }

  Ranking rank(const Source& source, int64_t k) const {
    const Ranking ranking{call_.memory.tensor({tokens(), k}), call_.memory.tensor({tokens(), k}, DType::i32)};
    call_.backend.clear(ranking);
    call_.backend.rank(q_, weights_, source, ranking);
    return ranking;
  }

  // The order of Shortlist: a NaN first, and ties to the lower slot.
  static auto best_first(const float* scores) {
    return [scores](int32_t slot) {
      return std::pair(std::isnan(scores[slot]) ? -INFINITY : -scores[slot], slot);
    };
  }

  Band band_of(const Ranking& rough, int64_t t) const {
    std::vector<int32_t> slots(std::min(count(t), k() + kMargin));
    std::iota(slots.begin(), slots.end(), 0);
    const int64_t sure = std::max<int64_t>(0, k() - kMargin);
    std::ranges::nth_element(slots, slots.begin() + sure, {}, best_first(rough.scores.at<float>(t)));
    Band band{{slots.begin() + sure, slots.end()}, k() - sure};
    std::ranges::sort(band.slots);
    return band;
  }

  // Strikes the band's losers from `rough`. False if a key outside the band may be on the wrong side.
  bool settle(const Band& band, const Ranking& rough, const float* scores, int64_t t) const {
    float error = 0;
    float highest = -INFINITY;
    float lowest = INFINITY;
    for (size_t i = 0; i < band.slots.size(); ++i) {
      const float estimate = *rough.scores.at<float>(t, band.slots[i]);
      if (!std::isfinite(estimate - scores[i])) return false;
      error = std::max(error, kErrorFactor * std::abs(estimate - scores[i]));
      highest = std::max(highest, estimate);
      lowest = std::min(lowest, estimate);
    }
    std::vector<int32_t> order(band.slots.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, best_first(scores));
    if (band.wanted < k() && highest - error <= scores[order[band.wanted]]) return false;
    if (count(t) > k() + kMargin && lowest + error >= scores[order[band.wanted - 1]]) return false;
    for (const int32_t loser : std::span(order).subspan(band.wanted)) {
      *rough.rows.at<int32_t>(t, band.slots[loser]) = -1;
    }
    return true;
  }

  const Call& call_;
  Tensor q_;
  Tensor weights_;
  Source source_;  // the range of a token that is done is emptied
  Tensor out_;
};

}  // namespace

void Kernels::index_topk(const IndexTopkArguments& arguments, const Tensor& out) {
  const Tensor& q = arguments.q;
  const Call call(*impl_);
  check_queries("q", q);
  const int64_t tokens = q.shape[0];
  check_floats("weights", arguments.weights, "[T, Hi]", {tokens, q.shape[1]});
  RowPages pages = row_pages("key_cache", arguments.key_cache);
  check_shape("key_cache", pages.key.codes, "[P, B, 1, Di]", {kAnyExtent, kAnyExtent, 1, q.shape[2]});
  check_readable("key_cache", arguments.key_cache, q);
  pages.value_width = 0;
  check_shape("out", out, "[T, k]", {tokens, kAnyExtent});
  require(out.shape[1] >= 1, "k: expected at least 1, got {}", out.shape[1]);
  require(out.dtype == DType::i32 && (out.strides[1] == 1 || out.shape[1] == 1 || tokens == 0),
          "out: expected int32 with a contiguous last axis, got {} with stride {}", name_of(out.dtype),
          out.strides[1]);
  const Source source =
      CheckedBatch(arguments.batch, "q", tokens, call.memory)
          .causal({"key_cache", pages, "block_table", arguments.batch.block_table}, {}, arguments.ratio);

  // Scratch memory follows k, so k is cut to what there is to choose from.
  int64_t k = 1;
  for (int64_t t = 0; t < tokens; ++t) {
    std::fill_n(out.at<int32_t>(t), out.shape[1], -1);
    k = std::clamp<int64_t>(*source.ranges.at<int32_t>(t, 1), k, out.shape[1]);
  }
  call.for_each_run(tokens, q.shape[1] * q.shape[2] + 4 * k, [&](int64_t begin, int64_t end) {
    const Selection selection(call, q.slice(0, begin, end), arguments.weights.slice(0, begin, end),
                              part_of(source, begin, end, call.memory),
                              out.slice(0, begin, end).slice(1, 0, k));
    q.dtype == DType::f32 ? selection.in_float32() : selection.in_fixed_point();
  });
}

}  // namespace farspan
