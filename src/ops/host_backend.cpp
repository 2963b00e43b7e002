#include "ops/host_backend.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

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

void HostBackend::merge(const Tensor& values, const Tensor& lse, const Partial& partial) {
  const int64_t width = values.shape[2];
  for_each(values.shape[0], values.shape[1] * width, [&](int64_t t) {
    for (int64_t h = 0; h < values.shape[1]; ++h) {
      const double score = *lse.at<float>(t, h) * std::numbers::log2e;
      if (std::isinf(score)) continue;
      float& max = *partial.max.at<float>(t, h);
      float& sum = *partial.sum.at<float>(t, h);
      float* into = partial.values.at<float>(t, h);
      if (sum == 0) std::fill_n(into, width, 0.0F);
      const float new_max = std::max(max, static_cast<float>(score));
      const float kept = std::exp2(max - new_max);
      const auto added = static_cast<float>(std::exp2(score - new_max));
      const float* from = values.at<float>(t, h);
      for (int64_t i = 0; i < width; ++i) into[i] = into[i] * kept + from[i] * added;
      sum = sum * kept + added;
      max = new_max;
    }
  });
}

void HostBackend::finish(const Partial& partial, const Tensor& sink, const Tensor& lse) {
  const int64_t heads = partial.values.shape[1];
  const int64_t width = partial.values.shape[2];
  for_each(partial.values.shape[0], heads * width, [&](int64_t t) {
    for (int64_t h = 0; h < heads; ++h) {
      const double max = *partial.max.at<float>(t, h);
      double sum = *partial.sum.at<float>(t, h);
      float* values = partial.values.at<float>(t, h);
      if (lse) *lse.at<float>(t, h) = static_cast<float>(max * std::numbers::ln2 + std::log(sum));
      if (sum == 0) {
        std::fill_n(values, width, 0.0F);
        continue;
      }
      if (sink) sum += std::exp2(*sink.at<float>(h) * std::numbers::log2e - max);
      const auto factor = static_cast<float>(1 / sum);
      for (int64_t i = 0; i < width; ++i) values[i] *= factor;
    }
  });
}

void HostBackend::clear(const Ranking& ranking) {
  for (int64_t t = 0; t < ranking.rows.shape[0]; ++t)
    std::fill_n(ranking.rows.at<int32_t>(t), ranking.rows.shape[1], -1);
}

void HostBackend::write_rows(const Pages& pages, const Sequences& sequences, const Tensor& rows,
                             const Tensor& keys, const Tensor& values) {
  if (const auto* packed = std::get_if<PackedPages>(&pages))
    return write_packed_rows(*packed, sequences, rows, keys, values);
  const auto& plain = std::get<RowPages>(pages);
  // In a ring, a later row replaces an earlier one, so each place is one thread's.
  constexpr int64_t kShares = 16;
  for_each(kShares, keys.shape.elements() * 4 / kShares, [&](int64_t share) {
    for_each_token(sequences, [&](int64_t sequence, int64_t t) {
      const int64_t row = *rows.at<int32_t>(t);
      if (row < 0) return;
      const RowPlace place = place_of(plain, sequences, sequence, row);
      for (int64_t h = 0; h < keys.shape[1] && (place.page + place.slot / 8) % kShares == share; ++h) {
        write_channels(plain.key, place, h, keys.at<float>(t, h));
        if (plain.key_tail) write_channels(plain.key_tail, place, h, keys.at<float>(t, h, plain.key.width()));
        if (plain.value) write_channels(plain.value, place, h, values.at<float>(t, h));
      }
    });
  });
}

}  // namespace farspan
