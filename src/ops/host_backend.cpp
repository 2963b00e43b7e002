#include "ops/host_backend.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/numbers.h"

namespace farspan {
namespace {

// The k best of `scores` in order, ties to the lower index. They are distinct even if scores are NaN.
void choose_best(const float* scores, int64_t count, int64_t k, int32_t* best) {
  for (int64_t candidate = 0; candidate < count; ++candidate) {
    int64_t rank = std::min(candidate, k);
    for (; rank > 0 && scores[candidate] > scores[best[rank - 1]]; --rank) {
      if (rank < k) best[rank] = best[rank - 1];
    }
    if (rank < k) best[rank] = static_cast<int32_t>(candidate);
  }
}

}  // namespace

void HostBackend::take_rows(const Tensor& table, const Tensor& ids, const Tensor& out) {
  for (int64_t t = 0; t < ids.shape[0]; ++t) {
    widen(table.address(*ids.at<int32_t>(t)), table.dtype, table.shape[1], out.at<float>(t));
  }
}

void HostBackend::rope_angles(const Tensor& positions, const Tensor& frequencies, float scale,
                              const Tensor& out) {
  for (int64_t t = 0; t < positions.shape[0]; ++t) {
    for (int64_t i = 0; i < frequencies.shape[0]; ++i) {
      const double angle = static_cast<float>(*positions.at<int32_t>(t)) * *frequencies.at<float>(i);
      *out.at<float>(t, 0, i) = static_cast<float>(std::cos(angle)) * scale;
      *out.at<float>(t, 1, i) = static_cast<float>(std::sin(angle)) * scale;
    }
  }
}

void HostBackend::route(const Tensor& logits, const RouterOptions& options, const Routing& out) {
  const int64_t experts = logits.shape[1];
  for (int64_t t = 0; t < logits.shape[0]; ++t) {
    const float* scores = logits.at<float>(t);
    int32_t* chosen = out.experts.at<int32_t>(t);
    choose_best(scores, experts, options.top_k, chosen);

    const auto mass = [&](int64_t expert) { return std::exp(double{scores[expert]} - scores[chosen[0]]); };
    double total = 0;
    for (int64_t i = 0; i < (options.renormalize ? options.top_k : experts); ++i) {
      total += mass(options.renormalize ? chosen[i] : i);
    }
    for (int64_t i = 0; i < options.top_k; ++i) {
      *out.weights.at<float>(t, i) = static_cast<float>(mass(chosen[i]) / total);
    }
  }
}

void HostBackend::clear(const Partial& partial) {
  for (int64_t t = 0; t < partial.max.shape[0]; ++t) {
    std::fill_n(partial.max.at<float>(t), partial.max.shape[1], -std::numeric_limits<float>::infinity());
    std::fill_n(partial.sum.at<float>(t), partial.sum.shape[1], 0.0F);
  }
}

}  // namespace farspan
