// Index scores in float32, of any shape and format.

#include "backends/cuda/attention/gather.h"
#include "backends/cuda/indexer/indexer_work.h"

namespace farspan::cuda {
namespace {

// A block multiplies the heads of one or two tokens with a tile of keys, a slab of 32 channels at a time. A
// warp has one token and 32 keys, and a lane has every eighth head and every fourth key of those. The order
// of each sum follows from the heads and the widths alone.
template <int kOwnHeads, int kTokens>
struct Float32Scores {
  static constexpr int kWarps = 4;  // few, so that several blocks fit an SM and hide each other's loads
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kHeads = 8 * kOwnHeads;  // heads multiplied in one pass
  static constexpr int kOwnKeys = 8;
  static constexpr int kTileKeys = kLanes * kWarps / kTokens;
  static constexpr int kPitch = 4 * kLanes + 16;  // spreads 8 rows over all banks
  // Shared memory: a slab of the keys, one of the queries, and the keys' places.
  static constexpr int kQueries = kTileKeys * kPitch;
  static constexpr int kPlaces = kQueries + kTokens * kHeads * kPitch;
  static constexpr int kSharedBytes = kPlaces + 8 * kTileKeys;

  using Dots = float[kOwnHeads][kOwnKeys];

  Round round;
  ScoringGrid<kTokens> grid;
  IndexQueries queries;
  IndexKeys keys;

  FARSPAN_DEVICE void run() const {
    const auto work = grid.find_work(round);
    if (work.keys.empty()) return;
    const int token = work.tokens.begin + warp_token();
    const ScoreList list(round, work.tokens, token, work.keys);
    FARSPAN_ROLLED
    for (int first_key = work.keys.begin; first_key < work.keys.end; first_key += kTileKeys) {
      if (thread_index() < kTileKeys) {
        store_place(kPlaces + 8 * thread_index(),
                    nearest_place(work.table, keys.page_rows, work.keys, first_key + thread_index()));
      }
      const int warp_first = first_key + warp_key();
      const bool wanted = list.wants({warp_first, warp_first + kLanes});
      float score = 0;
      FARSPAN_ROLLED
      for (int first_head = 0; first_head < queries.heads; first_head += kHeads) {
        Dots dots = {};
        multiply(min_of(token, work.tokens.end - 1), first_head, wanted, dots);
        if (wanted) score += weigh(token, first_head, dots);
      }
      list.offer(warp_first + lane_key() + 4 * lane_head(), score);
    }
  }

  FARSPAN_DEVICE static int warp_token() { return warp_index() / (kWarps / kTokens); }
  FARSPAN_DEVICE static int warp_key() { return warp_index() % (kWarps / kTokens) * kLanes; }
  FARSPAN_DEVICE static int lane_head() { return lane_index() % 8; }
  FARSPAN_DEVICE static int lane_key() { return lane_index() / 8; }

  FARSPAN_DEVICE void multiply(int token, int first_head, bool wanted, Dots& dots) const {
    FARSPAN_ROLLED
    for (int first = 0; first < queries.width;) {
      const bool in_rope = first >= keys.key.width;
      const int channels = min_of(kLanes, (in_rope ? queries.width : keys.key.width) - first);
      sync_block();
      if (lane_index() < channels) {
        const int channel = first + lane_index();
        stage_queries(token, first_head, channel);
        stage_keys(in_rope ? keys.rope : keys.key, channel - (in_rope ? keys.key.width : 0));
      } else if (lane_index() == channels) {
        // Channels are read in pairs.
        for (int row = warp_index(); row < kPlaces / kPitch; row += kWarps) stage(row * kPitch, 0);
      }
      sync_block();
      if (wanted) add_products(channels, dots);
      first += channels;
    }
  }

  // In staging, a lane has one channel.
  FARSPAN_DEVICE static void stage(int row_offset, float value) {
    store_shared<1>(row_offset + 4 * lane_index(), {{bits_of(value)}});
  }

  // The last head stands in for those past it.
  FARSPAN_DEVICE void stage_queries(int token, int first_head, int channel) const {
    constexpr int kTokenWarps = kWarps / kTokens;
    constexpr int kBatch = kHeads / kTokenWarps < 16 ? kHeads / kTokenWarps : 16;
    FARSPAN_ROLLED
    for (int first = warp_index() % kTokenWarps * kBatch; first < kHeads; first += kTokenWarps * kBatch) {
      float values[kBatch];
      FARSPAN_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        values[i] = queries.queries.at(token, min_of(first_head + first + i, queries.heads - 1))[channel];
      }
      FARSPAN_UNROLL
      for (int i = 0; i < kBatch; ++i)
        stage(kQueries + (warp_token() * kHeads + first + i) * kPitch, values[i]);
    }
  }

  FARSPAN_DEVICE static void stage_keys(const AnyChannels& part, int channel) {
    constexpr int kAtOnce = 8;
    FARSPAN_ROLLED
    for (int first = kAtOnce * warp_index(); first < kTileKeys; first += kAtOnce * kWarps) {
      float values[kAtOnce];
      gather(part, kPlaces + 8 * first, 0, channel, values);
      FARSPAN_UNROLL
      for (int i = 0; i < kAtOnce; ++i) stage((first + i) * kPitch, values[i]);
    }
  }

  FARSPAN_DEVICE static void add_products(int channels, Dots& dots) {
    const int own_keys = (warp_key() + lane_key()) * kPitch;
    const int own_heads = kQueries + (warp_token() * kHeads + lane_head()) * kPitch;
    FARSPAN_ROLLED
    for (int at = 0; at < 4 * channels; at += 8) {
      Words<2> key[kOwnKeys];
      FARSPAN_UNROLL
      for (int j = 0; j < kOwnKeys; ++j) key[j] = load_shared<2>(own_keys + 4 * j * kPitch + at);
      FARSPAN_UNROLL
      for (int i = 0; i < kOwnHeads; ++i) {
        const Words<2> query = load_shared<2>(own_heads + 8 * i * kPitch + at);
        FARSPAN_UNROLL
        for (int j = 0; j < kOwnKeys; ++j) {
          const float even = fmaf(float_of(query.at[0]), float_of(key[j].at[0]), dots[i][j]);
          dots[i][j] = fmaf(float_of(query.at[1]), float_of(key[j].at[1]), even);
        }
      }
    }
  }

  // The sum over these heads, for the lane's key number lane_head().
  FARSPAN_DEVICE float weigh(int token, int first_head, const Dots& dots) const {
    float sums[kOwnKeys] = {};
    FARSPAN_UNROLL
    for (int i = 0; i < kOwnHeads; ++i) {
      const int head = first_head + 8 * i + lane_head();
      if (head >= queries.heads) continue;
      const float weight = *queries.weights.at(token, head);
      // Unlike fmaxf, this keeps a NaN.
      FARSPAN_UNROLL
      for (int j = 0; j < kOwnKeys; ++j) sums[j] = fmaf(weight, dots[i][j] < 0 ? 0 : dots[i][j], sums[j]);
    }
    return reduce_scatter(sums);
  }
};

template <int kOwnHeads, int kTokens>
void launch_float32(const Round& round, const IndexQueries& queries, const IndexKeys& keys, Stream stream) {
  using Kernel = Float32Scores<kOwnHeads, kTokens>;
  const ScoringGrid<kTokens> grid(round, Kernel::kTileKeys, 2048);
  launch(Kernel{round, grid, queries, keys}, grid.grid(), stream);
}

template <int kTokens>
void launch_for_tokens(const Round& round, const IndexQueries& queries, const IndexKeys& keys,
                       Stream stream) {
  if (queries.heads <= 8) return launch_float32<1, kTokens>(round, queries, keys, stream);
  if (queries.heads <= 32) return launch_float32<4, kTokens>(round, queries, keys, stream);
  launch_float32<8, kTokens>(round, queries, keys, stream);
}

}  // namespace

void launch_score_in_float32(const Round& round, const IndexQueries& queries, const IndexKeys& keys,
                             Stream stream) {
  if (round.tokens <= round.sequences.count) return launch_for_tokens<1>(round, queries, keys, stream);
  launch_for_tokens<2>(round, queries, keys, stream);
}

}  // namespace farspan::cuda
