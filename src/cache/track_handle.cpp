#include "cache/track_handle.h"

namespace farspan {

bool TrackHandle::is_coded() const {
  const auto* rows = std::get_if<RowPages>(&pages_);
  return rows != nullptr && rows->key.scales && rows->key.codes.dtype == spec_.coding.codes;
}

void TrackHandle::append(const Tensor& keys, const Tensor& values) const {
  ops_.write_rows(pages_, places_.sequences, places_.rows,
                  keys.rank() == 2 ? keys.split_last(keys.shape[1]) : keys, values);
}

void TrackHandle::attend(const Tensor& queries, float scale, const Partial& partial,
                         const Tensor& indices) const {
  Source seen = source();
  seen.indices = indices;
  ops_.attend(queries, seen, scale, partial);
}

Tensor TrackHandle::best_rows(const Tensor& queries, const Tensor& weights, int64_t k) const {
  const Ranking ranking = ops_.empty_ranking(queries.shape[0], k);
  ops_.rank(queries, weights, source(), ranking);
  return ranking.rows;
}

Tensor TrackHandle::pool(const Tensor& rows, const Tensor& biases, int64_t width) const {
  append(rows);
  return ops_.pool(rows, source(), biases, width);
}

}  // namespace farspan
