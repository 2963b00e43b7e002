// index_topk. On the CPU, fixed point scores all the keys, and float32 scores again those that rounding
// leaves near the k-th best. A GPU scores them all in float32.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <vector>

#include "core/dtype.h"
#include "core/error.h"
#include "library/arguments.h"
#include "library/functions.h"
#include "library/sources.h"

namespace farspan::library {
namespace {

// So many keys are kept beyond the best k. With normal data, those in doubt reach a fifth of k past the cut.
int64_t margin_for(int64_t k) { return k / 3 + 32; }

// Selects the top k for one chunk of tokens, on the CPU.
class Selection {
 public:
  Selection(const Call& call, const Tensor& q, const Tensor& weights, const Source& source, const Tensor& out)
      : call_(call), q_(call.as_float32(q)), weights_(call.as_float32(weights)), source_(source), out_(out) {}

  void in_float32() const {
    Source source = source_;
    source.exact = true;
    const TopK best = select_top_k(source, k());
    for (int64_t t = 0; t < tokens(); ++t) {
      if (count(t) > 0) std::copy_n(best.rows.at<int32_t>(t), k(), out_.at<int32_t>(t));
    }
  }

  // Chooses the same keys as in_float32.
  void in_fixed_point() const {
    const TopK rough = select_top_k(source_, k() + margin_for(k()));
    std::vector<std::optional<Borderline>> borderlines(tokens());
    int64_t widest = 1;
    for (int64_t t = 0; t < tokens(); ++t) {
      borderlines[t] = count(t) > k() ? find_borderline(rough, t) : Borderline{};
      if (borderlines[t]) widest = std::max<int64_t>(widest, std::ssize(borderlines[t]->slots));
    }

    Source near = source_;
    near.exact = true;
    near.indices = call_.memory.tensor({tokens(), widest}, DType::i32);
    std::fill_n(near.indices.at<int32_t>(), tokens() * widest, -1);
    for (int64_t t = 0; t < tokens(); ++t) {
      if (const auto& borderline = borderlines[t]) {
        std::ranges::transform(borderline->slots, near.indices.at<int32_t>(t),
                               [&](int32_t slot) { return *rough.rows.at<int32_t>(t, slot); });
      }
    }
    const TopK rescored = select_top_k(near, widest);

    for (int64_t t = 0; t < tokens(); ++t) {
      if (const auto& borderline = borderlines[t]) {
        settle(*borderline, rescored.scores.at<float>(t),
               {rough.rows.at<int32_t>(t), rough.rows.at<int32_t>(t + 1)}, t);
      }
    }
    in_float32();
  }

 private:
  // The slots of a rough top-k that rounding may have put on the wrong side of the cut.
  struct Borderline {
    std::vector<int32_t> slots;  // ascending
    int64_t wanted = 0;          // how many of them belong to the top k
  };

  int64_t tokens() const { return out_.shape[0]; }
  int64_t k() const { return out_.shape[1]; }
  int64_t count(int64_t t) const { return *source_.ranges.at<int32_t>(t, 1); }

  TopK select_top_k(const Source& source, int64_t k) const {
    const TopK topk{call_.memory.tensor({tokens(), k}), call_.memory.tensor({tokens(), k}, DType::i32),
                    call_.memory.tensor({tokens()})};
    call_.backend.clear(topk);
    std::fill_n(topk.errors.at<float>(), tokens(), 0.0F);
    call_.backend.select_top_k(q_, weights_, source, topk);
    return topk;
  }

  // Strikes from `rough` the keys that cannot be among the best. Returns nothing if a key that `rough` lacks
  // may be among them.
  std::optional<Borderline> find_borderline(const TopK& rough, int64_t t) const {
    const std::span scores(rough.scores.at<float>(t), std::min(count(t), rough.scores.shape[1]));
    const double reach = 2.0 * *rough.errors.at<float>(t);  // scores further apart are in the right order
    if (!std::ranges::all_of(scores, [&](float score) { return std::isfinite(score + reach); })) return {};

    std::vector<float> ordered(scores.begin(), scores.end());
    const auto cut = ordered.begin() + k();
    std::ranges::nth_element(ordered, cut, std::greater());
    const double highest = *cut + reach;
    const double lowest = *std::min_element(ordered.begin(), cut) - reach;
    if (count(t) > std::ssize(scores) && *std::min_element(cut, ordered.end()) >= lowest) return {};

    Borderline borderline{.slots = {}, .wanted = k()};
    for (int32_t slot = 0; slot < std::ssize(scores); ++slot) {
      if (scores[slot] > highest) {
        --borderline.wanted;
      } else if (scores[slot] >= lowest) {
        borderline.slots.push_back(slot);
      } else {
        *rough.rows.at<int32_t>(t, slot) = -1;
      }
    }
    return borderline;
  }

  // Strikes from `rows` those that lose by the borderline slots' exact `scores`, and gives the token the
  // rest.
  void settle(const Borderline& borderline, const float* scores, std::span<int32_t> rows, int64_t t) const {
    std::vector<int32_t> order(borderline.slots.size());
    std::iota(order.begin(), order.end(), 0);
    // This is the back ends' top-k order: a NaN first, and ties to the lower row.
    std::ranges::nth_element(order, order.begin() + borderline.wanted, {}, [scores](int32_t i) {
      return std::pair(std::isnan(scores[i]) ? -INFINITY : -scores[i], i);
    });
    for (const int32_t loser : std::span(order).subspan(borderline.wanted))
      rows[borderline.slots[loser]] = -1;
    std::ranges::copy_if(rows, out_.at<int32_t>(t), [](int32_t row) { return row >= 0; });
    *source_.ranges.at<int32_t>(t, 1) = 0;
  }

  const Call& call_;
  Tensor q_;
  Tensor weights_;
  Source source_;  // the range of a token that is done is emptied
  Tensor out_;
};

// Fills all of `out`, which may be wider than k.
void select_on_gpu(const Call& call, const Tensor& q, const Tensor& weights, Source source, int64_t k,
                   const Tensor& out) {
  const Shape shape{out.shape[0], k};
  const TopK best{call.memory.tensor(shape), call.memory.tensor(shape, DType::i32)};
  source.exact = true;
  call.backend.clear(best);
  call.backend.select_top_k(call.as_float32(q), call.as_float32(weights), source, best);
  call.cuda->copy_integers(best.rows, out);
}

}  // namespace

void index_topk(const Call& call, const IndexTopkArguments& arguments, const Tensor& out) {
  const Tensor& q = arguments.q;
  check_queries("q", q);
  const int64_t tokens = q.shape[0];
  check_floats("weights", arguments.weights, "[T, Hi]", {tokens, q.shape[1]});
  RowPages pages = row_pages("key_cache", arguments.key_cache);
  check_shape("key_cache", pages.key.codes, "[P, B, 1, Di]", {kAnySize, kAnySize, 1, q.shape[2]});
  check_readable("key_cache", arguments.key_cache, q);
  pages.value_width = 0;
  check_shape("out", out, "[T, k]", {tokens, kAnySize});
  require(out.shape[1] >= 1, "k: expected at least 1, got {}", out.shape[1]);
  require(out.dtype == DType::i32 && (out.strides[1] == 1 || out.shape[1] == 1 || tokens == 0),
          "out: expected int32 with a contiguous last axis, got {} with stride {}", name_of(out.dtype),
          out.strides[1]);
  check_writable("out", out);
  call.check_device("q", q);
  call.check_device("weights", arguments.weights);
  call.check_device("key_cache", arguments.key_cache);
  call.check_device("out", out);
  const Source source =
      CheckedBatch(call, arguments.batch, "q", tokens)
          .causal({"key_cache", pages, "block_table", arguments.batch.block_table}, {}, arguments.ratio);

  // Scratch memory follows k, so k is cut to what there is to choose from.
  int64_t k = 1;
  for (int64_t t = 0; t < tokens; ++t) {
    k = std::clamp<int64_t>(*source.ranges.at<int32_t>(t, 1), k, out.shape[1]);
  }
  call.for_each_chunk(tokens, q.shape[1] * q.shape[2] + 8 * k, [&](int64_t begin, int64_t end) {
    const Tensor queries = q.slice(0, begin, end);
    const Tensor weights = arguments.weights.slice(0, begin, end);
    const Source part = part_of(call, source, begin, end);
    if (call.cuda != nullptr) return select_on_gpu(call, queries, weights, part, k, out.slice(0, begin, end));
    for (int64_t t = begin; t < end; ++t) std::fill_n(out.at<int32_t>(t), out.shape[1], -1);
    const Selection selection(call, queries, weights, part, out.slice(0, begin, end).slice(1, 0, k));
    q.dtype == DType::f32 ? selection.in_float32() : selection.in_fixed_point();
  });
}

}  // namespace farspan::library
