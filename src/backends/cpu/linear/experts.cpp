#include <algorithm>
#include <memory>
#include <utility>

#include "backends/cpu/linear/linear.h"
#include "backends/cpu/linear/products.h"

namespace farspan::cpu {
namespace {

// The experts' results are added up in pieces of so many channels, so that one token feeds several threads.
constexpr int64_t kSumChannels = 256;

// The choices of one mixture that this rank holds, sorted by expert. So each expert's weights are read once,
// for all of its tokens.
class SortedChoices {
 public:
  SortedChoices(Arena& scratch, const Mixture& mixture, int64_t tokens, int64_t width)
      : mixture_(mixture),
        top_k_(mixture.routing.experts ? mixture.routing.experts.shape[1] : 1),
        width_(width),
        inner_(mixture.experts[0].gate_up->outputs),
        ends_(scratch.array<int32_t>(std::ssize(mixture.experts))),
        row_of_choice_(scratch.array<int32_t>(tokens * top_k_)) {
    std::fill_n(ends_, mixture.experts.size(), 0);
    for_each_held(tokens, [&](int64_t expert, int64_t, int64_t) { ++ends_[expert]; });
    int32_t rows = 0;
    for (int32_t& end : std::span(ends_, mixture.experts.size())) rows += std::exchange(end, rows);
    token_of_row_ = scratch.array<int32_t>(rows);
    std::fill_n(row_of_choice_, tokens * top_k_, -1);
    for_each_held(tokens, [&](int64_t expert, int64_t token, int64_t choice) {
      row_of_choice_[choice] = ends_[expert]++;
      token_of_row_[row_of_choice_[choice]] = static_cast<int32_t>(token);
    });
    hidden_ = scratch.array<float>(rows * inner_);
    results_ = scratch.array<float>(rows * width_);
  }

  // Writes the two products of each expert that was chosen, and returns their number.
  size_t list_products(const Tensor& x, Product* gate_ups, Product* downs) const {
    size_t used = 0;
    for (int64_t expert = 0, first = 0; expert < std::ssize(mixture_.experts); first = ends_[expert++]) {
      const int64_t rows = ends_[expert] - first;
      if (rows == 0) continue;
      const GatedMlp& mlp = mixture_.experts[expert];
      float* hidden = hidden_ + first * inner_;
      gate_ups[used] = {
          mlp.gate_up.get(), {x.at<float>(), x.strides[0], rows, token_of_row_ + first}, hidden, inner_};
      downs[used++] = {
          mlp.down.get(), {hidden, inner_, rows, nullptr, mlp.limit}, results_ + first * width_, width_};
    }
    return used;
  }

  int64_t top_k() const { return top_k_; }

  void add_results(const RowKernels& kernels, int64_t token, Interval channels, float* sum) const {
    const Tensor& weights = mixture_.routing.weights;
    for (int64_t index = 0; index < top_k_; ++index) {
      const int64_t row = row_of_choice_[token * top_k_ + index];
      if (row < 0) continue;
      kernels.add_scaled(sum + channels.begin, results_ + row * width_ + channels.begin,
                         weights ? *weights.at<float>(token, index) : 1, channels.size());
    }
  }

 private:
  void for_each_held(int64_t tokens, const auto& visit) const {
    const Routing& routing = mixture_.routing;
    for (int64_t token = 0; token < tokens; ++token) {
      const int32_t* chosen = routing.experts ? routing.experts.at<int32_t>(token) : nullptr;
      for (int64_t index = 0; index < top_k_; ++index) {
        const int64_t expert = chosen != nullptr ? chosen[index] - routing.first_expert : 0;
        if (0 <= expert && expert < std::ssize(mixture_.experts))
          visit(expert, token, token * top_k_ + index);
      }
    }
  }

  const Mixture& mixture_;
  int64_t top_k_;
  int64_t width_;
  int64_t inner_;           // the gates and ups of one row
  int32_t* ends_;           // [experts]: where the rows of each end
  int32_t* row_of_choice_;  // [tokens, top_k]: -1 for an expert of another rank
  int32_t* token_of_row_ = nullptr;
  float* hidden_ = nullptr;
  float* results_ = nullptr;
};

}  // namespace

void mixtures(Context& context, const Tensor& x, std::span<const Mixture> mixtures, const Tensor& out) {
  const int64_t tokens = x.shape[0];
  const int64_t width = out.shape[1];
  Arena& scratch = context.scratch;
  const Arena::Scope scope(scratch);
  int64_t experts = 0;
  for (const Mixture& mixture : mixtures) experts += std::ssize(mixture.experts);
  auto* gate_ups = scratch.array<Product>(experts);
  auto* downs = scratch.array<Product>(experts);
  const std::span sorted(scratch.array<SortedChoices>(std::ssize(mixtures)), mixtures.size());
  size_t used = 0;
  int64_t top_k = 0;
  for (size_t i = 0; i < mixtures.size(); ++i) {
    std::construct_at(&sorted[i], scratch, mixtures[i], tokens, width);
    used += sorted[i].list_products(x, gate_ups + used, downs + used);
    top_k += sorted[i].top_k();
  }
  if (used == 0) return;

  multiply(context, {gate_ups, used});
  multiply(context, {downs, used});
  const int64_t pieces = ceil_div(width, kSumChannels);
  context.pool.for_each(tokens * pieces, top_k * kSumChannels, [&](int64_t item) {
    const int64_t first = item % pieces * kSumChannels;
    for (const SortedChoices& choices : sorted) {
      choices.add_results(context.table.rows, item / pieces, {first, std::min(first + kSumChannels, width)},
                          out.at<float>(item / pieces));
    }
  });
}

}  // namespace farspan::cpu
