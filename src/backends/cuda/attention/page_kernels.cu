// The kernels that write packed pages, and that turn index lists into pages and slots.

#include "backends/cuda/attention/rotation_args.h"
#include "backends/cuda/device/row_chunks.h"

namespace farspan::cuda {
namespace {

// Returns null if the token writes no row.
FARSPAN_DEVICE uint32_t* packed_row(const WriteArgs& args, const PackedView& pages, int token, int head) {
  const int row = args.rows[token];
  const int32_t* table = table_of(args.sequences, token);
  if (!args.sequences.hold(token) || row < 0) return nullptr;
  return reinterpret_cast<uint32_t*>(pages.row_at(table[row >> pages.page_shift], row, head));
}

FARSPAN_DEVICE float balance_at(const PackedView& pages, int head, int channel) {
  return pages.balance.data ? pages.balance.at(0, head)[channel] : 1.0F;
}

// A warp stores a row. `key` and `value` take a channel within their widths.
template <class Key, class Value>
FARSPAN_DEVICE void store_packed(const WriteArgs& args, const PackedView& pages, uint32_t* row, Key key,
                                 Value value) {
  const auto pair_of = [](auto channel, int at, int width) {
    return pack(Half::f16, at < width ? channel(at) : 0.0F, at + 1 < width ? channel(at + 1) : 0.0F);
  };
  const int key_pairs = pages.key_chunks * kChunk / 2;
  const int pairs = key_pairs + pages.value_chunks * kChunk / 2;
  uint32_t non_finite = 0;
  for (int pair = lane_index(); pair < pairs; pair += kLanes) {
    const uint32_t bits = pair < key_pairs ? pair_of(key, 2 * pair, args.key_width)
                                           : pair_of(value, 2 * (pair - key_pairs), args.value_width);
    row[pair] = bits;
    non_finite |= not_finite(bits);
  }
  if (ballot(non_finite != 0) == 0) return;
  for (int pair = lane_index(); pair < pairs; pair += kLanes) row[pair] = pair < key_pairs ? 0x7E007E00 : 0;
}

constexpr int kHeadWarps = 4;

// A warp has one head of one token.
struct WritePacked {
  static constexpr int kThreads = kHeadWarps * kLanes;
  static constexpr int kSharedBytes = 0;
  WriteArgs args;
  PackedView pages;

  FARSPAN_DEVICE void run() const {
    const int token = block_index().x;
    const int head = block_index().y * kHeadWarps + warp_index();
    uint32_t* row = head < args.heads ? packed_row(args, pages, token, head) : nullptr;
    if (row == nullptr) return;
    store_packed(
        args, pages, row, [&](int at) { return args.keys.at(token, head)[at] / balance_at(pages, head, at); },
        [&](int at) { return args.values.at(token, head)[at]; });
  }
};

// A warp has a KV head or a query head of one token, of at most kWidth channels. It starts all its loads
// before it needs any, and a KV head's row passes through shared memory.
template <int kWidth>
struct RotateAndWrite {
  static constexpr int kThreads = kHeadWarps * kLanes;
  static constexpr int kSharedBytes = kHeadWarps * 8 * kWidth;
  static constexpr int kPairs = kWidth / 2 / kLanes;  // pairs of channels that one lane holds
  RotationArgs rotation;
  WriteArgs args;
  PackedView pages;

  FARSPAN_DEVICE void run() const {
    const int token = block_index().x;
    const int head = block_index().y * kHeadWarps + warp_index();
    if (head >= args.heads + rotation.heads) return;
    const bool is_key = head < args.heads;
    const float* x = is_key ? args.keys.at(token, head) : rotation.queries.at(token, head - args.heads);
    const HeadNorm norm = is_key ? rotation.key_norm : rotation.query_norm;
    const int pairs = args.key_width / 2;
    // Each lane has channels i and i + pairs, which turn together.
    const auto channel_of = [&](int own) { return own / 2 * kLanes + lane_index() + own % 2 * pairs; };
    const auto exists = [&](int own) { return own / 2 * kLanes + lane_index() < pairs; };
    float channels[2 * kPairs];
    float weights[2 * kPairs];
    float angles[2 * kPairs];
    float balances[2 * kPairs];
    float values[2 * kPairs];
    FARSPAN_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      channels[i] = exists(i) ? x[channel_of(i)] : 0.0F;
      weights[i] = exists(i) && norm.weight ? norm.weight[channel_of(i)] : 1.0F;
      angles[i] = exists(i) ? rotation.angles.at(token, i % 2)[channel_of(i - i % 2)] : 0.0F;
      balances[i] = exists(i) && is_key ? balance_at(pages, head, channel_of(i)) : 1.0F;
      const int at = i * kLanes + lane_index();
      values[i] = is_key && at < args.value_width ? args.values.at(token, head)[at] : 0.0F;
    }
    uint32_t* row = is_key ? packed_row(args, pages, token, head) : nullptr;
    const float factor = norm.weight ? rms_factor_in_warp(x, args.key_width, norm.eps) : 1.0F;

    const int staged = warp_index() * 8 * kWidth;
    FARSPAN_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      const float own = channels[i] * factor * weights[i];
      const float other = channels[i ^ 1] * factor * weights[i ^ 1];
      const float rotated = fmaf(own, angles[i - i % 2], (i % 2 == 0 ? -other : other) * angles[i | 1]);
      if (!is_key) {
        if (exists(i)) rotation.queries.at(token, head - args.heads)[channel_of(i)] = rotated;
        continue;
      }
      if (exists(i)) store_shared<1>(staged + 4 * channel_of(i), {{bits_of(rotated / balances[i])}});
      store_shared<1>(staged + 4 * (kWidth + i * kLanes + lane_index()), {{bits_of(values[i])}});
    }
    if (row == nullptr) return;
    sync_warp();
    const auto key = [&](int at) { return float_of(load_shared<1>(staged + 4 * at).at[0]); };
    store_packed(args, pages, row, key, [&](int at) { return key(kWidth + at); });
  }
};

// A block has one token. In each round a warp counts the used entries among its 32, and all add up the
// counts.
struct ResolveLists {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kSharedBytes = 4 * kWarps;
  ListArgs args;

  FARSPAN_DEVICE void run() const {
    const int token = args.first_token + block_index().x;
    const int width = args.sequences.hold(token) ? args.width : 0;
    const int32_t* table = table_of(args.sequences, token);
    int count = 0;
    for (int first = 0; first < width; first += kThreads) {
      const int entry = first + thread_index();
      const int row = entry < width ? args.indices.at(token)[entry] : -1;
      const uint32_t used = ballot(row >= 0);
      if (lane_index() == 0) store_shared<1>(4 * warp_index(), {{static_cast<uint32_t>(count_bits(used))}});
      sync_block();
      int position = count_bits(used & ((1U << lane_index()) - 1));
      for (int warp = 0; warp < kWarps; ++warp) {
        if (warp == warp_index()) position += count;
        count += static_cast<int>(load_shared<1>(4 * warp).at[0]);
      }
      sync_block();
      if (row >= 0)
        args.lists.at(block_index().x)[position] = {table[row / args.page_rows], row % args.page_rows};
    }
    if (thread_index() < 2) args.ranges.at(block_index().x)[thread_index()] = thread_index() * count;
  }
};

}  // namespace

void launch_write(const WriteArgs& args, const PackedView& pages, Stream stream) {
  launch(WritePacked{args, pages}, {args.tokens, (args.heads + kHeadWarps - 1) / kHeadWarps}, stream);
}

void launch_rotate_and_write(const RotationArgs& rotation, const WriteArgs& args, const PackedView& pages,
                             Stream stream) {
  static_assert(kMaxSeparateWidth <= kWarpRowWidth);
  const Grid grid{args.tokens, (args.heads + rotation.heads + kHeadWarps - 1) / kHeadWarps};
  if (args.key_width <= 128 && args.value_width <= 128)
    return launch(RotateAndWrite<128>{rotation, args, pages}, grid, stream);
  launch(RotateAndWrite<kMaxSeparateWidth>{rotation, args, pages}, grid, stream);
}

void launch_resolve_lists(const ListArgs& args, Stream stream) {
  launch(ResolveLists{args}, {args.tokens}, stream);
}

}  // namespace farspan::cuda
