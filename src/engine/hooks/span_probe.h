#pragma once

#include <cstdint>
#include <vector>

#include "core/batch.h"
#include "engine/hooks/watch.h"
#include "models/model.h"

namespace farspan {

// Answers a SpanQuery for this rank's heads. Each token attends to each span once more, by itself, and the
// sum of that softmax is the span's weight. So no score is kept, and keys are read from whichever tier holds
// them.
class SpanProbe {
 public:
  // The query and the batch must outlive the probe.
  SpanProbe(const SpanQuery& query, const Batch& batch, int64_t layers);

  void observe(const Pass& pass, const AttendedPart& part);
  const std::vector<float>& masses() const { return masses_; }

 private:
  // One token's weights in one layer, over the parts so far.
  struct Tally {
    int64_t layer = -1;
    std::vector<double> log2_sums{};  // [spans, H]
  };

  int64_t spans() const { return std::ssize(query_.starts); }
  int64_t span_of(int64_t position) const;
  Partial attend_by_span(Ops& ops, const AttendedPart& part, int64_t token, int64_t position) const;
  void add(Tally& tally, const Partial& by_span, int64_t token);

  const SpanQuery& query_;
  const Batch& batch_;
  int64_t layers_;
  std::vector<Tally> tallies_;
  std::vector<float> masses_;  // [tokens, layers, spans]
};

}  // namespace farspan
