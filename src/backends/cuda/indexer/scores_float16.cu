// Index scores on tensor cores. Keys are the rows of the products, and a token's heads their columns.

#include "backends/cuda/indexer/index_tiles.h"

namespace farspan::cuda {
namespace {

// A warp has eight heads, and a lane the pair of each chunk that it will hold in a product.
struct RoundQueries {
  static constexpr int kThreads = kIndexHeads / 8 * kLanes;
  static constexpr int kSharedBytes = 0;
  IndexQueries from;
  int distance;
  RoundedQuery* out;

  FARSPAN_DEVICE void run() const {
    constexpr int kChunks = kIndexWidth / kChunk;
    const int token = block_index().x;
    const int head = thread_index() / 4;
    const int pair = thread_index() % 4;
    const int first = pair / distance * 2 * distance + pair % distance;
    const int width = head < from.heads ? from.width : 0;
    float values[2 * kChunks];
    uint32_t amax = 0;
    FARSPAN_UNROLL
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int channel = i / 2 * kChunk + first + i % 2 * distance;
      values[i] = channel < width ? from.queries.at(token, head)[channel] : 0.0F;
      amax = update_amax(amax, values[i]);
    }
    const HalfRange range(reduce<4>(amax, [](uint32_t a, uint32_t b) { return a > b ? a : b; }));
    FARSPAN_UNROLL
    for (int i = 0; i < kChunks / 4; ++i) {
      Words<4> pairs;
      FARSPAN_UNROLL
      for (int j = 0; j < 4; ++j) {
        pairs.at[j] = pack(Half::f16, values[8 * i + 2 * j] * range.up, values[8 * i + 2 * j + 1] * range.up);
      }
      out[token].fragments[warp_index()][i][lane_index()] = pairs;
    }
    if (pair == 0)
      out[token].factors[head] = width > 0 ? *from.weights.at(token, head) * range.down / 2 : 0.0F;
  }
};

// All the heads of one token, in a warp's registers.
template <int kHeads>
class QueryFragments {
  static constexpr int kHeadFragments = kHeads / 8;

 public:
  FARSPAN_DEVICE explicit QueryFragments(const RoundedQuery& query) {
    FARSPAN_UNROLL
    for (int n = 0; n < kHeadFragments; ++n) {
      FARSPAN_UNROLL
      for (int i = 0; i < kIndexWidth / 32; ++i) fragments_[n][i] = query.fragments[n][i][lane_index()];
      FARSPAN_UNROLL
      for (int i = 0; i < 2; ++i) factors_[n][i] = query.factors[8 * n + lane_index() % 4 * 2 + i];
    }
  }

  // Lanes 2 and 3 of each four repeat lanes 0 and 1.
  FARSPAN_DEVICE static int own_key() { return lane_index() / 4 + lane_index() % 2 * 8; }

  // Returns the score of own_key() in the strip at that offset, without the key's factor.
  FARSPAN_DEVICE float score(int strip, int pitch) const {
    float dots[kHeadFragments][4] = {};
    const int own = strip + lane_index() % 16 * pitch + lane_index() / 16 * 16;
    FARSPAN_UNROLL
    for (int step = 0; step < kIndexWidth / 16; ++step) {
      const Words<4> keys = load_matrices(own + 32 * step);
      FARSPAN_UNROLL
      for (int n = 0; n < kHeadFragments; ++n) {
        const Words<4>& heads = fragments_[n][step / 2];
        mma(Half::f16, dots[n], keys, heads.at[step % 2 * 2], heads.at[step % 2 * 2 + 1]);
      }
    }
    // x + |x| is twice relu(x). Unlike fmaxf, it keeps a NaN.
    float sums[2] = {};
    FARSPAN_UNROLL
    for (int n = 0; n < kHeadFragments; ++n) {
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i)
        sums[i / 2] = fmaf(factors_[n][i % 2], dots[n][i] + fabsf(dots[n][i]), sums[i / 2]);
    }
    const float half = reduce_scatter(sums);
    return half + float_of(shuffle(bits_of(half), lane_index() ^ 2));
  }

 private:
  Words<4> fragments_[kHeadFragments][kIndexWidth / 32];
  float factors_[kHeadFragments][2];
};

// In prefill each warp has a token, and reads the whole tile. With fewer tokens, warps divide its strips. Two
// blocks fit an SM, so that one multiplies while the other decodes.
template <Number kCode, int kHeads>
struct Float16Scores {
  static constexpr int kWarps = 4;
  using Tiles = IndexTiles<kCode, kWarps>;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = Tiles::kSharedBytes;

  Round round;
  ScoringGrid<kWarps> grid;
  const RoundedQuery* queries;
  StagedKeys keys;

  FARSPAN_DEVICE void run() const {
    const auto work = grid.find_work(round);
    if (work.keys.empty()) return;
    Tiles tiles(keys, work.table, work.keys);
    const int token_warps = kWarps / (work.tokens.end - work.tokens.begin);  // a power of two
    const int token = work.tokens.begin + warp_index() / token_warps;
    const ScoreList list(round, work.tokens, token, work.keys);
    const QueryFragments<kHeads> query(queries[min_of(token, work.tokens.end - 1)]);

    FARSPAN_ROLLED
    for (int first_key = tiles.first_key(); first_key < work.keys.end; first_key += Tiles::kTileKeys) {
      tiles.advance(first_key);
      FARSPAN_ROLLED
      for (int strip = (warp_index() & (token_warps - 1)) * kStripKeys; strip < Tiles::kTileKeys;
           strip += token_warps * kStripKeys) {
        if (!list.wants({first_key + strip, first_key + strip + kStripKeys})) continue;
        const int key = strip + query.own_key();
        const float factor = float_of(load_shared<1>(key * Tiles::kPitch + Tiles::kFactor).at[0]);
        const float score = query.score(strip * Tiles::kPitch, Tiles::kPitch) * factor;
        if (lane_index() % 4 < 2) list.offer(first_key + key, score);
      }
    }
  }
};

template <Number kCode, int kHeads>
void launch_float16(const Round& round, const RoundedQuery* queries, const IndexKeys& keys, Stream stream) {
  using Kernel = Float16Scores<kCode, kHeads>;
  const ScoringGrid<Kernel::kWarps> grid(round, 4 * Kernel::Tiles::kTileKeys, 64 * Kernel::Tiles::kTileKeys);
  launch(Kernel{round, grid, queries, StagedKeys(keys)}, grid.grid(), stream);
}

template <int kHeads>
void launch_for_heads(const Round& round, const RoundedQuery* queries, const IndexKeys& keys, Stream stream) {
  const Number code = keys.key.code;
  if (code == Number::f16) return launch_float16<Number::f16, kHeads>(round, queries, keys, stream);
  if (code == Number::bf16) return launch_float16<Number::bf16, kHeads>(round, queries, keys, stream);
  if (code == Number::e4m3) return launch_float16<Number::e4m3, kHeads>(round, queries, keys, stream);
  launch_float16<Number::e2m1, kHeads>(round, queries, keys, stream);
}

}  // namespace

void launch_round_queries(const IndexQueries& queries, int tokens, Number code, RoundedQuery* out,
                          Stream stream) {
  launch(RoundQueries{queries, pair_distance(code), out}, {tokens}, stream);
}

void launch_score_on_tensor_cores(const Round& round, const RoundedQuery* queries, int heads,
                                  const IndexKeys& keys, Stream stream) {
  if (heads <= kIndexHeads / 2) return launch_for_heads<kIndexHeads / 2>(round, queries, keys, stream);
  launch_for_heads<kIndexHeads>(round, queries, keys, stream);
}

}  // namespace farspan::cuda
