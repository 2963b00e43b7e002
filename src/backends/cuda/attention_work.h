#pragma once

// How attention is cut into blocks. The host reads no device memory, so it launches an upper bound on the
// blocks, and each finds its own work.

#include "backends/cuda/lanes.h"

namespace farspan::cuda {

// A query row is one head of one token; those that read one KV head are numbered token * group + head. A warp
// has 16 rows, and one of kSlices equal slices of the channels. The bits of a result depend on kSlices and
// kTileKeys, and not on kWarps.
template <int kKeys, int kValues, bool kOwnValues, int kSliceCount, int kTile, int kWarps>
struct Tiling {
  static constexpr int kKeyWidth = kKeys;
  static constexpr int kValueWidth = kValues;
  static constexpr bool kRoomForValues = kOwnValues;  // else they are the key's first channels
  static constexpr int kSlices = kSliceCount;
  static constexpr int kTileKeys = kTile;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kRows = 16 * kWarps / kSlices;
  // A tile's row is a key, then a value, in float16. An odd number of 16 bytes spreads 8 rows over all banks.
  static constexpr int kPitch = 2 * (kKeyWidth + (kRoomForValues ? kValueWidth : 0)) + 16;
  static constexpr int kTileBytes = kTileKeys * kPitch;

  static_assert(kKeyWidth % (16 * kSlices) == 0 && kValueWidth % (16 * kSlices) == 0);
  static_assert(kSegment % kTileKeys == 0 && kTileKeys % 16 == 0 && kPitch % 32 == 16);
};

constexpr int kLanesPerKey = 8;  // that copy it, so that they read 128 bytes in a row

struct Range {
  int begin;
  int end;

  FARSPAN_DEVICE bool empty() const { return begin >= end; }
  FARSPAN_DEVICE bool holds(int i) const { return i >= begin && i < end; }
  FARSPAN_DEVICE bool meets(Range other) const { return begin < other.end && other.begin < end; }
  FARSPAN_DEVICE Range hull(Range other) const {
    return {lesser(begin, other.begin), greater(end, other.end)};
  }
  // The empty range that leaves a hull as it is.
  FARSPAN_DEVICE static Range none() { return {INT32_MAX, 0}; }
};

FARSPAN_DEVICE Range warp_hull(Range own) {
  return {reduce<kLanes>(own.begin, [](int a, int b) { return lesser(a, b); }),
          reduce<kLanes>(own.end, [](int a, int b) { return greater(a, b); })};
}

FARSPAN_DEVICE Range keys_of(const AttendArgs& args, int token) {
  const Range range{args.ranges.at(token)[0], args.ranges.at(token)[1]};
  return range.empty() ? Range::none() : range;
}

struct Work {
  Range rows;  // of one sequence; with lists, of one token
  Range keys;  // that any of them sees, and all between
  int kv_head;
  const int32_t* table;  // either this
  const Place* list;     // or this
};

// Sequence s has its first block at query_starts[s] * group / rows + s, which leaves room for a part-filled
// one.
inline Grid grid_for(const AttendArgs& args, int block_rows) {
  const int tokens = args.partial.tokens;
  const int blocks = args.lists.data ? tokens * ((args.group + block_rows - 1) / block_rows)
                                     : tokens * args.group / block_rows + args.sequences.count;
  return {blocks, args.partial.heads / args.group, args.segments > 0 ? args.segments : 1};
}

// The same for all threads of the block.
template <int kRows>
FARSPAN_DEVICE Work find_work(const AttendArgs& args, int block) {
  Work work{{}, Range::none(), block_index().y, nullptr, nullptr};
  if (args.lists.data) {
    const int blocks = (args.group + kRows - 1) / kRows;
    const int token = block / blocks;
    work.rows = {token * args.group + block % blocks * kRows, (token + 1) * args.group};
    work.list = args.lists.at(token);
  } else {
    const auto first_row = [&](int s) { return args.sequences.query_starts[s] * args.group; };
    const auto first_block = [&](int s) { return first_row(s) / kRows + s; };
    const int sequence = last_at_most(args.sequences.count, block, first_block);
    if (block < first_block(sequence)) return work;
    work.rows = {first_row(sequence) + (block - first_block(sequence)) * kRows, first_row(sequence + 1)};
    work.table = args.sequences.block_table.at(sequence);
  }
  work.rows.end = lesser(work.rows.end, work.rows.begin + kRows);
  if (work.rows.empty()) return work;

  const int last_token = (work.rows.end - 1) / args.group;
  for (int token = work.rows.begin / args.group + lane_index(); token <= last_token; token += kLanes) {
    work.keys = work.keys.hull(keys_of(args, token));
  }
  work.keys = warp_hull(work.keys);
  if (args.segments > 0) {
    const int first = block_index().z * kSegment;
    work.keys = {greater(work.keys.begin, first), lesser(work.keys.end, first + kSegment)};
  }
  return work;
}

}  // namespace farspan::cuda
