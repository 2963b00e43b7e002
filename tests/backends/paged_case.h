#pragma once

#include <numeric>

#include "backends/harness.h"

namespace farspan::test {

// The keys and values of one sequence, with queries that each see a range of them.
struct SequenceCase {
  Tensor keys;                  // [N, Hkv, D]
  Tensor values;                // [N, Hkv, Dv]
  Tensor queries;               // [T, H, D]
  std::vector<int32_t> ranges;  // [T, 2]

  // Returns the same case with only the queries [begin, end).
  SequenceCase only(int64_t begin, int64_t end) const {
    return {
        keys, values, queries.slice(0, begin, end), {ranges.begin() + 2 * begin, ranges.begin() + 2 * end}};
  }
};

struct Heads {
  int64_t query = 4;
  int64_t kv = 2;
  int64_t key_width = 32;
  int64_t value_width = 32;
};

// The last `queries` of `length` tokens ask, and each sees at most `window` tokens up to itself.
inline SequenceCase causal_case(Workbench& bench, const Heads& heads, int32_t length, int32_t queries,
                                int32_t window = 1 << 30) {
  SequenceCase made{bench.normal({length, heads.kv, heads.key_width}),
                    bench.normal({length, heads.kv, heads.value_width}),
                    bench.normal({queries, heads.query, heads.key_width}),
                    {}};
  for (int32_t end = length - queries + 1; end <= length; ++end) {
    made.ranges.insert(made.ranges.end(), {std::max(0, end - window), end});
  }
  return made;
}

struct PagingOptions {
  int64_t page_rows = 32;
  uint8_t unused_byte = 0xFF;   // a NaN in every float format
  std::vector<int32_t> cuts{};  // keys at which the source is cut
  Tensor key_balance{};
  Tensor value_balance{};
  CacheFormat format = CacheFormat::bits16;
};

// Writes the sequences into shuffled pages, and attends: [T, H, Dv].
template <class AnyBackend>
Values attend_paged(AnyBackend& backend, const std::vector<SequenceCase>& cases,
                    const PagingOptions& options = {}) {
  Workbench bench;
  const Shape& query_shape = cases[0].queries.shape;
  const TrackSpec spec{.heads = cases[0].keys.shape[1],
                       .key_width = query_shape[2],
                       .value_width = cases[0].values.shape[2],
                       .key_balance = options.key_balance,
                       .value_balance = options.value_balance};
  int64_t width = 1;
  for (const SequenceCase& one : cases)
    width = std::max(width, ceil_div(one.keys.shape[0], options.page_rows));
  std::vector<int32_t> ids(cases.size() * width);
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::shuffle(ids, bench.random());
  const Tensor table = bench.integers(ids, {std::ssize(cases), width});
  const int64_t page_bytes = backend.page_rules().packed_bytes(spec, options.format, options.page_rows);
  const PackedPages pages{spec, bench.arena().bytes(std::ssize(ids) * page_bytes), options.page_rows,
                          page_bytes, options.format};
  std::memset(pages.data, options.unused_byte, ids.size() * page_bytes);

  std::vector<int32_t> starts{0};
  std::vector<int32_t> ranges;
  Values queries;
  for (int64_t s = 0; s < std::ssize(cases); ++s) {
    const SequenceCase& one = cases[s];
    std::vector<int32_t> rows(one.keys.shape[0]);
    std::iota(rows.begin(), rows.end(), 0);
    backend.write_rows(pages,
                       {bench.integers({0, static_cast<int32_t>(rows.size())}), table.slice(0, s, s + 1)},
                       bench.integers(rows), one.keys, one.values);
    for (int64_t page = ceil_div(std::ssize(rows), options.page_rows); page < width; ++page) {
      *table.at<int32_t>(s, page) = 1 << 30;
    }
    starts.push_back(starts.back() + static_cast<int32_t>(one.queries.shape[0]));
    ranges.insert(ranges.end(), one.ranges.begin(), one.ranges.end());
    std::ranges::copy(values_of(one.queries), std::back_inserter(queries));
  }

  const int64_t tokens = starts.back();
  const Partial partial{bench.filled({tokens, query_shape[1]}, NAN),
                        bench.filled({tokens, query_shape[1]}, NAN),
                        bench.filled({tokens, query_shape[1], spec.value_width}, NAN)};
  const Tensor all_queries = bench.arena().tensor({tokens, query_shape[1], query_shape[2]});
  std::ranges::copy(queries, all_queries.at<float>());
  backend.clear(partial);
  for (size_t part = 0; part <= options.cuts.size(); ++part) {
    std::vector<int32_t> clipped = ranges;
    for (int32_t& key : clipped) {
      key = std::clamp(key, part > 0 ? options.cuts[part - 1] : 0,
                       part < options.cuts.size() ? options.cuts[part] : 1 << 30);
    }
    backend.attend(all_queries,
                   {pages, {bench.integers(starts), table}, bench.integers(clipped, {tokens, 2})},
                   1 / std::sqrt(static_cast<float>(spec.key_width)), partial);
  }
  backend.finish(partial, {}, {});
  return values_of(partial.values);
}

}  // namespace farspan::test
