#pragma once

#include "ops/ops.h"

namespace farspan {

// All that a model sees of the cache: one of its tracks, for the tokens of the present step.
class TrackHandle {
 public:
  // `source.ranges` is causal: each token sees the rows up to its own, which is `rows` (i32 [T]).
  TrackHandle(Ops& ops, const Source& source, const Tensor& rows) : ops_(ops), source_(source), rows_(rows) {}

  // keys [T, Hkv, D], values [T, Hkv, Dv]
  void append(const Tensor& keys, const Tensor& values) const {
    ops_.write_rows(source_.pages, source_.sequences, rows_, keys, values);
  }
  // Folds the rows that each query [T, H, D] may see into `partial`.
  void attend(const Tensor& queries, float scale, const Partial& partial) const {
    ops_.attend(queries, source_, scale, partial);
  }

 private:
  Ops& ops_;
  Source source_;
  Tensor rows_;
};

}  // namespace farspan
