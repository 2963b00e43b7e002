#pragma once

// Ops too small to tune, defined once for every back end that computes on the host.

#include "ops/backend.h"

namespace farspan {

class HostBackend : public Backend {
 public:
  void take_rows(const Tensor& table, const Tensor& ids, const Tensor& out) final;
  void rope_angles(const Tensor& positions, const Tensor& frequencies, float scale, const Tensor& out) final;
  void route(const Tensor& logits, const RouterOptions& options, const Routing& out) final;
  void clear(const Partial& partial) final;
};

// Calls visit(sequence, token) for each packed token.
template <class Visit>
void for_each_token(const Sequences& sequences, const Visit& visit) {
  const int32_t* starts = sequences.query_starts.at<int32_t>();
  for (int64_t sequence = 0; sequence + 1 < sequences.query_starts.shape[0]; ++sequence) {
    for (int64_t token = starts[sequence]; token < starts[sequence + 1]; ++token) visit(sequence, token);
  }
}

// The page that holds one row of a sequence.
inline std::byte* page_of(const TrackPages& pages, const Sequences& sequences, int64_t sequence,
                          int64_t row) {
  return pages.data + *sequences.block_table.at<int32_t>(sequence, row / pages.page_rows) * pages.page_bytes;
}

}  // namespace farspan
