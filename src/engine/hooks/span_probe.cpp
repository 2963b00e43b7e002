#include "engine/hooks/span_probe.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "ops/host_copy.h"

namespace farspan {
namespace {

constexpr double kLog2OfZero = -std::numeric_limits<double>::infinity();
// This bounds the scratch memory of a probe.
constexpr int64_t kSpansAtOnce = 256;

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

int64_t sequence_of(Ops& ops, const Sequences& sequences, int64_t token) {
  const HostCopy copy(ops.device(), sequences.query_starts);
  const std::span starts(copy->at<int32_t>(), copy->shape[0]);
  return std::ranges::upper_bound(starts, token) - starts.begin() - 1;
}

// Returns i32 [lists, width], in which -1 fills each list up.
Tensor padded_lists(Ops& ops, std::span<const std::vector<int32_t>> lists, int64_t width) {
  std::vector<int32_t> all(lists.size() * width, -1);
  for (int64_t i = 0; i < std::ssize(lists); ++i) std::ranges::copy(lists[i], all.begin() + i * width);
  return ops.integers(all).split_last(width);
}

}  // namespace

SpanProbe::SpanProbe(const SpanQuery& query, const Batch& batch, int64_t layers, Interval own, int64_t heads)
    : query_(query),
      batch_(batch),
      rows_(query.heads.empty() ? layers : std::ssize(query.heads)),
      weight_(query.heads.empty() ? 1 / static_cast<double>(heads) : 1),
      targets_(layers),
      masses_((query.end - query.begin) * rows_ * spans()) {
  const auto add = [&](int64_t layer, int64_t head, int64_t row) {
    if (!own.contains(head)) return;
    targets_[layer].heads.push_back(static_cast<int32_t>(head - own.begin));
    targets_[layer].rows.push_back(row);
  };
  for (int64_t row = 0; row < rows_; ++row) {
    if (!query.heads.empty()) {
      add(query.heads[row].first, query.heads[row].second, row);
    } else {
      for (int64_t head = 0; head < heads; ++head) add(row, head, row);
    }
  }
}

void SpanProbe::observe(const Pass& pass, const AttendedPart& part) {
  const Targets& targets = targets_[pass.layer];
  if (targets.heads.empty()) return;
  if (pass.layer != layer_) {
    finish_layer();
    layer_ = pass.layer;
    log2_sums_.assign((query_.end - query_.begin) * targets.heads.size() * spans(), kLog2OfZero);
  }
  const int64_t stop = std::min(query_.end, part.first_token + part.queries.shape[0]);
  for (int64_t token = std::max(query_.begin, part.first_token); token < stop; ++token)
    tally(pass.ops, part, token - part.first_token);
}

const std::vector<float>& SpanProbe::masses() {
  finish_layer();
  return masses_;
}

int64_t SpanProbe::span_of(int64_t position) const {
  return std::ranges::upper_bound(query_.starts, position) - query_.starts.begin() - 1;
}

// A compressed row counts where its last token stands.
SpanProbe::SpanRows SpanProbe::rows_by_span(Ops& ops, const AttendedPart& part, int64_t token) const {
  const auto row_of = [&](const Tensor& rows) { return HostCopy(ops.device(), rows[token]); };
  const int64_t ratio = part.track.ratio;
  SpanRows found;
  if (part.chosen) {
    const HostCopy chosen = row_of(part.chosen);
    const HostCopy indices = row_of(part.source.indices);
    std::map<int64_t, std::vector<int32_t>> lists;
    for (int64_t i = 0; i < part.chosen.shape[1]; ++i) {
      if (const int32_t row = *chosen->at<int32_t>(i); row >= 0)
        lists[span_of((row + 1) * ratio - 1)].push_back(*indices->at<int32_t>(i));
    }
    for (auto& [span, list] : lists) {
      found.spans.push_back(static_cast<int32_t>(span));
      found.lists.push_back(std::move(list));
    }
    return found;
  }

  const HostCopy own = row_of(part.source.ranges);
  const int32_t* range = own->at<int32_t>();
  int64_t left_out = part.source.first_row;  // the rows before the block table's first
  if (part.track.window)
    left_out += batch_.positions[part.first_token + token] + 1 - *row_of(part.whole_ranges)->at<int32_t>(1);
  const auto first_row = [&](int64_t span) {
    if (span == spans()) return range[1];
    return static_cast<int32_t>(
        std::clamp<int64_t>(query_.starts[span] / ratio - left_out, range[0], range[1]));
  };
  for (int32_t span = 0; span < spans(); ++span) {
    // Streamed pages come in whole segments. A span is always cut there, so that each tier rounds alike.
    const int32_t end = first_row(span + 1);
    for (int32_t begin = first_row(span); begin < end; begin = found.ranges.back()) {
      const auto next_segment = static_cast<int32_t>((begin / kSegmentKeys + 1) * kSegmentKeys);
      found.spans.push_back(span);
      found.ranges.insert(found.ranges.end(), {begin, std::min(end, next_segment)});
    }
  }
  return found;
}

// Each span becomes a sequence of one query. `token` counts from the part's first.
void SpanProbe::tally(Ops& ops, const AttendedPart& part, int64_t token) {
  const std::vector<int32_t>& heads = targets_[layer_].heads;
  const SpanRows seen = rows_by_span(ops, part, token);
  const int64_t sequence = sequence_of(ops, part.source.sequences, token);
  double* log2_sums = &log2_sums_[(part.first_token + token - query_.begin) * heads.size() * spans()];
  for (int64_t first = 0; first < std::ssize(seen.spans); first += kSpansAtOnce) {
    const auto scope = ops.scope();
    const int64_t count = std::min(kSpansAtOnce, std::ssize(seen.spans) - first);
    std::vector<int32_t> query_starts(count + 1);
    std::iota(query_starts.begin(), query_starts.end(), 0);
    Source source{.pages = part.source.pages,
                  .sequences = {ops.integers(query_starts),
                                repeated_row(part.source.sequences.block_table, sequence, count)},
                  .wanted_heads = heads};
    if (part.chosen) {
      source.indices = padded_lists(ops, std::span(seen.lists).subspan(first, count), part.chosen.shape[1]);
    } else {
      source.ranges = ops.integers(std::span(seen.ranges).subspan(2 * first, 2 * count)).split_last(2);
    }
    const Partial partial = ops.empty_partial({count, part.queries.shape[1], part.track.value_width});
    ops.attend(repeated_row(part.queries, token, count), source, part.scale, partial);

    const HostCopy max(ops.device(), partial.max);
    const HostCopy sum(ops.device(), partial.sum);
    for (int64_t target = 0; target < std::ssize(heads); ++target) {
      for (int64_t i = 0; i < count; ++i) {
        double& own = log2_sums[target * spans() + seen.spans[first + i]];
        if (const double weight = *sum->at<float>(i, heads[target]); weight != 0)
          own = log2_of_sum(own, *max->at<float>(i, heads[target]) + std::log2(weight));
      }
    }
  }
}

void SpanProbe::finish_layer() {
  if (layer_ < 0) return;
  std::span<double> rest = log2_sums_;
  for (int64_t token = 0; token < query_.end - query_.begin; ++token) {
    for (const int64_t row : targets_[layer_].rows) {
      const std::span<double> sums = rest.first(spans());
      rest = rest.subspan(spans());
      const double largest = std::ranges::max(sums);
      if (largest == kLog2OfZero) continue;
      double total = 0;
      for (double& sum : sums) total += sum = std::exp2(sum - largest);
      float* masses = &masses_[(token * rows_ + row) * spans()];
      for (int64_t span = 0; span < spans(); ++span)
        masses[span] += static_cast<float>(weight_ * sums[span] / total);
    }
  }
  layer_ = -1;
}

}  // namespace farspan
