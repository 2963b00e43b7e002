#pragma once

// How attention is cut into blocks. The host reads no device memory, so it launches an upper bound on the
// blocks, and each finds its own work.

#include <algorithm>

#include "backends/cuda/attention/attention_args.h"

namespace farspan::cuda {

constexpr int kLanesPerKey = 8;  // lanes copy one key together, so they read 128 adjacent bytes

struct Range {
  int begin;
  int end;

  FARSPAN_DEVICE bool empty() const { return begin >= end; }
  FARSPAN_DEVICE bool holds(int i) const { return i >= begin && i < end; }
  FARSPAN_DEVICE bool meets(Range other) const { return begin < other.end && other.begin < end; }
  FARSPAN_DEVICE Range hull(Range other) const {
    return {min_of(begin, other.begin), max_of(end, other.end)};
  }
  FARSPAN_DEVICE Range within(Range other) const {
    return {max_of(begin, other.begin), min_of(end, other.end)};
  }
  FARSPAN_DEVICE static Range of_segments(int first, int count) {
    return {first * kSegment, (first + count) * kSegment};
  }
  // The empty range that leaves a hull as it is.
  FARSPAN_DEVICE static Range none() { return {INT32_MAX, 0}; }
};

FARSPAN_DEVICE Range warp_hull(Range own) {
  return {uniform(reduce<kLanes>(own.begin, [](int a, int b) { return min_of(a, b); })),
          uniform(reduce<kLanes>(own.end, [](int a, int b) { return max_of(a, b); }))};
}

FARSPAN_DEVICE Range keys_of(const AttendArgs& args, int token) {
  const Range range{args.ranges.at(token)[0], args.ranges.at(token)[1]};
  const Range asking{args.sequences.query_starts[0], args.sequences.query_starts[args.sequences.count]};
  return range.empty() || !(args.lists.data || asking.holds(token)) ? Range::none() : range;
}

// Returns those of `keys` that belong to this round of split-K.
FARSPAN_DEVICE Range in_round(Range keys, const SplitKeys& split) {
  return keys.within(Range::of_segments(split.first_segment, split.segments));
}

// One block's work. A query row is one head of one token. Those that read one KV head are numbered token *
// group + head.
struct Work {
  Range rows;  // query rows, all of one sequence, or of one token if keys come from lists
  Range keys;  // the hull of the keys that those rows see
  int kv_head;
  int owner;  // that sequence or token

  FARSPAN_DEVICE int page_at(const AttendArgs& args, int entry) const {
    return args.sequences.block_table.at(opaque(owner))[entry];
  }
  FARSPAN_DEVICE PageSlot place_of(const AttendArgs& args, int key, int page_rows) const {
    if (args.lists.data) return args.lists.at(opaque(owner))[key];
    return {page_at(args, key / page_rows), key % page_rows};
  }
};

struct alignas(16) QueryRow {
  Range keys;  // none for a row past the block's last
  int token;
  int head;

  FARSPAN_DEVICE static QueryRow of(const AttendArgs& args, const Work& work, int row_in_block) {
    const int row = work.rows.begin + row_in_block;
    const int token = row / args.group;
    return {work.rows.holds(row) ? keys_of(args, token) : Range::none(), token,
            work.kv_head * args.group + row % args.group};
  }

  // `offset` is in shared memory.
  FARSPAN_DEVICE void store(int offset) const {
    Words<4> words;
    memcpy(&words, this, sizeof words);
    store_shared<4>(offset, words);
  }
  FARSPAN_DEVICE static QueryRow load(int offset) {
    const Words<4> words = load_shared<4>(offset);
    QueryRow row;
    memcpy(&row, &words, sizeof row);
    return row;
  }
};

// Along z, blocks share the segments of a split.
inline Grid grid_of_blocks(const AttendArgs& args, int blocks) {
  const int kv_heads = args.partial.heads / args.group;
  return {blocks, kv_heads,
          std::max(1, std::min(args.split.segments, args.split.max_blocks / blocks / kv_heads))};
}

// Sequence s has its first block at query_starts[s] * group / rows + s, which leaves room for a part-filled
// one.
inline Grid grid_for(const AttendArgs& args, int block_rows) {
  const int tokens = args.partial.tokens;
  return grid_of_blocks(args, args.lists.data ? tokens * ((args.group + block_rows - 1) / block_rows)
                                              : tokens * args.group / block_rows + args.sequences.count);
}

// Returns the keys of one split. The segments that exist, not those that the block table has room for, are
// divided equally.
FARSPAN_DEVICE Range split_of(Range keys, int split, int splits) {
  if (keys.empty()) return keys;
  const int first = keys.begin / kSegment;
  const int count = (keys.end - 1) / kSegment + 1 - first;
  const int each = (count + splits - 1) / splits;
  const int before = min_of(split * each, count);
  return keys.within(Range::of_segments(first + before, min_of(each, count - before)));
}

// Returns the same work to all threads of the block.
template <int kRows>
FARSPAN_DEVICE Work find_work(const AttendArgs& args, Grid grid, Grid index = block_index()) {
  // Later queries see more keys, so they go first.
  const int block = grid.x - 1 - index.x;
  Work work{{}, Range::none(), index.y, 0};
  if (args.lists.data) {
    const int blocks = (args.group + kRows - 1) / kRows;
    const int token = block / blocks;
    work.rows = {token * args.group + block % blocks * kRows, (token + 1) * args.group};
    work.owner = token;
  } else {
    // Tokens outside all sequences go with the nearest, and see no keys.
    const auto first_row = [&](int s) {
      return args.group * (s == 0                      ? 0
                           : s == args.sequences.count ? args.partial.tokens
                                                       : args.sequences.query_starts[s]);
    };
    const auto first_block = [&](int s) { return first_row(s) / kRows + s; };
    const int sequence = last_at_most(args.sequences.count, block, first_block);
    work.rows = {first_row(sequence) + (block - first_block(sequence)) * kRows, first_row(sequence + 1)};
    work.owner = sequence;
  }
  work.rows.end = min_of(work.rows.end, work.rows.begin + kRows);

  const int last_token = work.rows.empty() ? -1 : (work.rows.end - 1) / args.group;
  for (int token = work.rows.begin / args.group + lane_index(); token <= last_token; token += kLanes) {
    work.keys = work.keys.hull(keys_of(args, token));
  }
  work.keys = warp_hull(work.keys);
  if (args.split.segments > 0) work.keys = split_of(in_round(work.keys, args.split), index.z, grid.z);
  return {work.rows, {uniform(work.keys.begin), uniform(work.keys.end)}, work.kv_head, uniform(work.owner)};
}

}  // namespace farspan::cuda
