#include "engine/hooks/span_probe.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "ops/host_copy.h"

namespace farspan {
namespace {

constexpr double kLog2OfZero = -std::numeric_limits<double>::infinity();

double log2_of_sum(double a, double b) {
  if (a == kLog2OfZero) return b;
  return std::max(a, b) + std::log2(1 + std::exp2(-std::abs(a - b)));
}

// Returns a view that repeats one index of the first axis `count` times.
Tensor repeated_row(const Tensor& tensor, int64_t index, int64_t count) {
  Tensor rows = tensor.slice(0, index, index + 1);
  rows.shape[0] = count;
  rows.strides[0] = 0;
  return rows;
}

}  // namespace

SpanProbe::SpanProbe(const SpanQuery& query, const Batch& batch, int64_t layers)
    : query_(query),
      batch_(batch),
      layers_(layers),
      tallies_(query.end - query.begin),
      masses_(tallies_.size() * layers * spans()) {}

void SpanProbe::observe(const Pass& pass, const AttendedPart& part) {
  const int64_t stop = std::min(query_.end, part.first_token + part.queries.shape[0]);
  for (int64_t token = std::max(query_.begin, part.first_token); token < stop; ++token) {
    Tally& tally = tallies_[token - query_.begin];
    if (tally.layer != pass.layer)
      tally = {pass.layer, std::vector(spans() * part.queries.shape[1], kLog2OfZero)};
    const auto scope = pass.ops.scope();
    const Partial by_span = attend_by_span(pass.ops, part, token - part.first_token, batch_.positions[token]);
    const HostCopy max(pass.ops.device(), by_span.max);
    const HostCopy sum(pass.ops.device(), by_span.sum);
    add(tally, {*max, *sum, {}}, token);
  }
}

int64_t SpanProbe::span_of(int64_t position) const {
  return std::ranges::upper_bound(query_.starts, position) - query_.starts.begin() - 1;
}

// Each span becomes a sequence of one query. A compressed row counts where its last token stands.
Partial SpanProbe::attend_by_span(Ops& ops, const AttendedPart& part, int64_t token, int64_t position) const {
  const Sequences& sequences = part.source.sequences;
  const auto row_of = [&](const Tensor& rows) { return HostCopy(ops.device(), rows[token]); };
  const HostCopy all_starts(ops.device(), sequences.query_starts);
  const std::span query_starts(all_starts->at<int32_t>(), all_starts->shape[0]);
  const int64_t sequence = std::ranges::upper_bound(query_starts, token) - query_starts.begin() - 1;
  std::vector<int32_t> integers(spans() + 1);
  std::iota(integers.begin(), integers.end(), 0);
  Source source{part.source.pages,
                {ops.integers(integers), repeated_row(sequences.block_table, sequence, spans())}};

  const int64_t ratio = part.track.ratio;
  if (part.chosen) {
    const int64_t k = part.chosen.shape[1];
    const HostCopy chosen = row_of(part.chosen);
    const HostCopy indices = row_of(part.source.indices);
    integers.assign(spans() * k, -1);
    for (int64_t i = 0; i < k; ++i) {
      const int32_t row = *chosen->at<int32_t>(i);
      if (row >= 0) integers[span_of((row + 1) * ratio - 1) * k + i] = *indices->at<int32_t>(i);
    }
    source.indices = ops.integers(integers).split_last(k);
  } else {
    const HostCopy own = row_of(part.source.ranges);
    const int32_t* range = own->at<int32_t>();
    int64_t left_out = part.source.first_row;  // the rows before the block table's first
    if (part.track.window) left_out += position + 1 - *row_of(part.whole_ranges)->at<int32_t>(1);
    const auto first_row = [&](int64_t span) {
      if (span == spans()) return range[1];
      return static_cast<int32_t>(
          std::clamp<int64_t>(query_.starts[span] / ratio - left_out, range[0], range[1]));
    };
    integers.clear();
    for (int64_t span = 0; span < spans(); ++span)
      integers.insert(integers.end(), {first_row(span), first_row(span + 1)});
    source.ranges = ops.integers(integers).split_last(2);
  }
  const Partial partial = ops.empty_partial({spans(), part.queries.shape[1], part.track.value_width});
  ops.attend(repeated_row(part.queries, token, spans()), source, part.scale, partial);
  return partial;
}

void SpanProbe::add(Tally& tally, const Partial& by_span, int64_t token) {
  const int64_t heads = by_span.sum.shape[1];
  float* masses = &masses_[((token - query_.begin) * layers_ + tally.layer) * spans()];
  std::fill_n(masses, spans(), 0.0F);
  for (int64_t head = 0; head < heads; ++head) {
    double total = kLog2OfZero;
    for (int64_t span = 0; span < spans(); ++span) {
      double& own = tally.log2_sums[span * heads + head];
      if (const double sum = *by_span.sum.at<float>(span, head); sum != 0)
        own = log2_of_sum(own, *by_span.max.at<float>(span, head) + std::log2(sum));
      total = log2_of_sum(total, own);
    }
    for (int64_t span = 0; span < spans() && total != kLog2OfZero; ++span)
      masses[span] += static_cast<float>(std::exp2(tally.log2_sums[span * heads + head] - total) /
                                         static_cast<double>(heads));
  }
}

}  // namespace farspan
