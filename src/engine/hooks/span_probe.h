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
  // The query and the batch must outlive the probe. This rank has `own` of a layer's `heads`.
  SpanProbe(const SpanQuery& query, const Batch& batch, int64_t layers, Interval own, int64_t heads);

  void observe(const Pass& pass, const AttendedPart& part);
  // Returns this rank's term of the answer, once the forward pass has ended.
  const std::vector<float>& masses();

 private:
  // This rank's heads of one layer that the answer needs, and the row of the answer that each adds to.
  struct Targets {
    std::vector<int32_t> heads{};
    std::vector<int64_t> rows{};
  };
  // The rows of a part that one token sees in each span: a range, or else a list.
  struct SpanRows {
    std::vector<int32_t> spans{};  // only those that have any
    std::vector<int32_t> ranges{};
    std::vector<std::vector<int32_t>> lists{};
  };

  int64_t spans() const { return std::ssize(query_.starts); }
  int64_t span_of(int64_t position) const;
  SpanRows rows_by_span(Ops& ops, const AttendedPart& part, int64_t token) const;
  void tally(Ops& ops, const AttendedPart& part, int64_t token);
  void finish_layer();

  const SpanQuery& query_;
  const Batch& batch_;
  int64_t rows_;                   // of the answer, for each token
  double weight_;                  // of a head in its row
  std::vector<Targets> targets_;   // by layer
  int64_t layer_ = -1;             // the layer that is being tallied
  std::vector<double> log2_sums_;  // [tokens, its targets, spans], over the parts so far
  std::vector<float> masses_;      // [tokens, rows, spans]
};

}  // namespace farspan
