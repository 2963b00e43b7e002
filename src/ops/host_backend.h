#pragma once

// Ops too small to tune, defined once for every back end that computes on the host.

#include <algorithm>
#include <cmath>

#include "core/function_ref.h"
#include "ops/backend.h"
#include "ops/recurrence.h"

namespace farspan {

class HostBackend : public Backend, public RecurrentOps {
 public:
  RecurrentOps* recurrent() final { return this; }
  void delta_gates(const Tensor& b, const Tensor& a, const Tensor& a_log, const Tensor& dt_bias,
                   const Tensor& betas, const Tensor& log_decays) final;
  void take_rows(const Weight& table, const Tensor& ids, const Tensor& out) final;
  void rope_angles(const Tensor& positions, const Tensor& frequencies, float scale, const Tensor& out) final;
  void layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps,
                  const Tensor& out) final;
  void hadamard(const Tensor& x) final;
  void round_as(const Tensor& x, const Coding& coding) final;
  void mark_non_finite(const Tensor& x, int32_t mark, const Tensor& marks) final;
  void choose_experts(const Tensor& logits, const Tensor& bias, const RouterOptions& options,
                      const Tensor& chosen) final;
  void routing_weights(const Tensor& logits, const RouterOptions& options, const Routing& routing) final;
  void stream_weights(const Tensor& y, const Tensor& base, const Tensor& scales, const StreamOptions& options,
                      const Tensor& out) final;
  void pool(const Tensor& fresh, const Source& earlier, const Tensor& biases, const Tensor& out) final;
  void clear(const Partial& partial) final;
  void merge(const Tensor& values, const Tensor& lse, const Partial& partial) final;
  void finish(const Partial& partial, const Tensor& sink, const Tensor& lse) final;
  void clear(const TopK& topk) final;
  void write_rows(const Pages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
                  const Tensor& values) override;

 protected:
  virtual void write_packed_rows(const PackedPages& pages, const Sequences& sequences, const Tensor& rows,
                                 const Tensor& keys, const Tensor& values) = 0;
  // Calls body(item) for each item in [0, items), maybe on several threads. An item touches about
  // `item_values`.
  virtual void for_each(int64_t items, int64_t item_values, FunctionRef<void(int64_t)> body) = 0;

  // Calls body(t, h) for each row of x [T, H, D]. A token's heads stay together unless tokens are few and
  // wide.
  template <class Body>
  void for_each_head(const Tensor& x, const Body& body) {
    constexpr int64_t kManyTokens = 256;
    constexpr int64_t kWideToken = 4096;
    const int64_t heads = x.shape[1];
    if (x.shape[0] < kManyTokens && x.shape[2] * heads > kWideToken) {
      return for_each(x.shape[0] * heads, x.shape[2], [&](int64_t row) { body(row / heads, row % heads); });
    }
    for_each(x.shape[0], heads * x.shape[2], [&](int64_t t) {
      for (int64_t h = 0; h < heads; ++h) body(t, h);
    });
  }
};

// These two are RecurrentOps::delta_gates for one token and head.
inline float delta_beta(float b) { return static_cast<float>(1 / (1 + std::exp(-double{b}))); }
inline float delta_log_decay(float a, float a_log, float dt_bias) {
  const double x = double{a} + dt_bias;
  const double softplus = std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
  return static_cast<float>(-std::exp(double{a_log}) * softplus);
}

// Calls visit(sequence, token) for each packed token.
template <class Visit>
void for_each_token(const Sequences& sequences, const Visit& visit) {
  const int32_t* starts = sequences.query_starts.at<int32_t>();
  for (int64_t sequence = 0; sequence + 1 < sequences.query_starts.shape[0]; ++sequence) {
    for (int64_t token = starts[sequence]; token < starts[sequence + 1]; ++token) visit(sequence, token);
  }
}

inline int64_t sequence_of(const Sequences& sequences, int64_t token) {
  const std::span starts(sequences.query_starts.at<int32_t>(), sequences.query_starts.shape[0]);
  return std::ranges::upper_bound(starts, token) - starts.begin() - 1;
}

// The page that holds one row of a sequence.
inline std::byte* page_of(const PackedPages& pages, const Sequences& sequences, int64_t sequence,
                          int64_t row) {
  return pages.data + *sequences.block_table.at<int32_t>(sequence, row / pages.page_rows) * pages.page_bytes;
}

inline RowSlot place_of(const RowPages& pages, const Sequences& sequences, int64_t sequence, int64_t row) {
  return {*sequences.block_table.at<int32_t>(sequence, row / pages.page_rows()), row % pages.page_rows()};
}

}  // namespace farspan
