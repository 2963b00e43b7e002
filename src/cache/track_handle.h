#pragma once

#include "ops/ops.h"

namespace farspan {

// Where the T tokens of a step stand in the tracks of one ratio or window.
struct TrackPlaces {
  Sequences sequences;
  Tensor ranges;        // i32 [T, 2]: the rows that a token may see
  Tensor rows;          // i32 [T]: the one that it writes, or -1
  Tensor group_starts;  // i32 [T]: the position of the first token of that row
};

// All that a model sees of the cache: one of its tracks, for the tokens of the present step.
class TrackHandle {
 public:
  TrackHandle(Ops& ops, const TrackSpec& spec, const Pages& pages, const TrackPlaces& places)
      : ops_(ops), spec_(spec), pages_(pages), places_(places) {}

  const TrackSpec& spec() const { return spec_; }
  // Whether rows are rounded as the spec's coding says.
  bool is_coded() const;
  const Tensor& group_starts() const { return places_.group_starts; }

  // keys [T, Hkv, D] or [T, D], values [T, Hkv, Dv]. With a ratio, only the last token of each group counts.
  void append(const Tensor& keys, const Tensor& values = {}) const;
  // Folds the rows that each query [T, H, D] may see, or those in `indices`, into `partial`.
  void attend(const Tensor& queries, float scale, const Partial& partial, const Tensor& indices = {}) const;
  // i32 [T, k], ascending, then -1; see Backend::rank.
  Tensor best_rows(const Tensor& queries, const Tensor& weights, int64_t k) const;
  // [T, width]; see Backend::pool. Keeps those of `rows` that a later step needs.
  Tensor pool(const Tensor& rows, const Tensor& biases, int64_t width) const;

 private:
  Source source() const { return {pages_, places_.sequences, places_.ranges}; }

  Ops& ops_;
  const TrackSpec& spec_;
  const Pages& pages_;
  const TrackPlaces& places_;
};

}  // namespace farspan
