// Products of operands and matrices. Weights are the left side of each mma, so that eight tokens fill it, and
// go straight from global memory to registers: no two warps need the same ones.

#include "backends/cuda/device/partition.h"
#include "backends/cuda/linear/product_args.h"

namespace farspan::cuda {
namespace {

constexpr int kKSteps = kGroupColumns / 16;
constexpr int kGroupBytes = 2 * kGroupColumns;  // of an operand

FARSPAN_DEVICE int quad_index() { return lane_index() / 4; }
FARSPAN_DEVICE int place_in_quad() { return lane_index() % 4; }

struct ProductArgs {
  RowOrder order;
  Operands x;
  RawSums sums;
};

// A lane's part of one group of a strip: 32 columns of the rows quad_index() and 8 further.
template <Number kFormat>
struct Strip {
  static constexpr int kLoads = kFormat == Number::f16 ? 4 : kFormat == Number::e4m3 ? 2 : 1;
  Words<4> codes[2][kLoads];
  uint32_t scales[2];

  FARSPAN_DEVICE void load(const MatrixView& matrix, int first_row, int group) {
    FARSPAN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t index =
          int64_t{first_row + quad_index() + 8 * half} * (matrix.layout.depth / kGroupColumns) + group;
      const Words<4>* own = reinterpret_cast<const Words<4>*>(matrix.codes) + index * 4 * kLoads;
      FARSPAN_UNROLL
      for (int i = 0; i < kLoads; ++i) codes[half][i] = own[4 * i + place_in_quad()];
      scales[half] = kFormat == Number::f16 ? 0 : matrix.scales[index];
    }
  }

  FARSPAN_DEVICE uint32_t pair_at(int half, int unit, int pair) const {
    if constexpr (kFormat == Number::f16) {
      return codes[half][unit].at[pair];
    } else if constexpr (kFormat == Number::e4m3) {
      return e4m3_pair_apart(codes[half][unit / 2].at[unit % 2 * 2 + pair / 2], pair % 2);
    } else {
      const uint32_t scale = (scales[half] >> 8 * place_in_quad() & 0xFF) * 0x04000400;
      return multiply_pairs(e2m1_pair_apart(codes[half][0].at[unit], pair), scale);
    }
  }
};

template <Number kFormat>
struct DecodedStrip {
  Words<4> fragments[kKSteps];
  float scales[2];

  FARSPAN_DEVICE void decode(const Strip<kFormat>& strip) {
    FARSPAN_UNROLL
    for (int k_step = 0; k_step < kKSteps; ++k_step) {
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i)
        fragments[k_step].at[i] = strip.pair_at(i % 2, k_step / 2, k_step % 2 * 2 + i / 2);
    }
    scales[0] = float_of(strip.scales[0]);
    scales[1] = float_of(strip.scales[1]);
  }

  // Multiplies the strip by the units of token quad_index().
  FARSPAN_DEVICE Floats<4> times(const Words<4> (&units)[4]) const {
    Floats<4> sums{};
    FARSPAN_UNROLL
    for (int k_step = 0; k_step < kKSteps; ++k_step) {
      const Words<4>& unit = units[k_step / 2];
      mma(Half::f16, sums.at, fragments[k_step], unit.at[k_step % 2 * 2], unit.at[k_step % 2 * 2 + 1]);
    }
    if constexpr (kFormat == Number::e4m3) {
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) sums.at[i] *= scales[i / 2];
    }
    return sums;
  }
};

// Stores the totals of a strip and of eight tokens from `first_token` on.
FARSPAN_DEVICE void store_totals(const Floats<4>& totals, const RawSums& sums, const RowTile& tile,
                                 int first_token, int first_row) {
  FARSPAN_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int token = first_token + 2 * place_in_quad() + i % 2;
    const int row = first_row + quad_index() + i / 2 * 8;
    if (token < tile.count) sums.data[int64_t{tile.first + token} * sums.width + row] = totals.at[i];
  }
}

// The kernel for a few tokens, where reading the weights is all the cost. A block has one strip, so that
// there are many. Its warps take the groups in turn, and the first adds up their sums.
template <Number kFormat, int kWarps>
struct NarrowProduct {
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = 2 * 16 * kThreads;
  ProductArgs args;

  FARSPAN_DEVICE void run() const {
    const RowTile tile = args.order.tile(block_index().x);
    if (tile.count == 0) return;
    const MatrixView matrix = args.order.matrices[tile.matrix];
    if (matrix.layout.format != kFormat) return;
    const int first_row = block_index().y * kStripRows;
    const int groups = matrix.layout.depth / kGroupColumns;
    const char* token = args.x.data + (tile.first + min_of(quad_index(), tile.count - 1)) * args.x.row_bytes;

    Floats<4> totals{};
    Strip<kFormat> next{};
    if (warp_index() < groups) next.load(matrix, first_row, warp_index());
    FARSPAN_ROLLED
    for (int first = 0; first < groups; first += kWarps) {
      const int stage = first / kWarps % 2 * 16 * kThreads;
      if (const int group = first + warp_index(); group < groups) {
        const auto* own = reinterpret_cast<const Words<4>*>(token + group * kGroupBytes) + place_in_quad();
        const Words<4> units[4] = {own[0], own[4], own[8], own[12]};
        const Strip<kFormat> strip = next;
        if (group + kWarps < groups) next.load(matrix, first_row, group + kWarps);
        DecodedStrip<kFormat> decoded;
        decoded.decode(strip);
        const Floats<4> sums = decoded.times(units);
        store_shared<4>(stage + 16 * thread_index(), {{bits_of(sums.at[0]), bits_of(sums.at[1]),
                                                       bits_of(sums.at[2]), bits_of(sums.at[3])}});
      }
      sync_block();
      for (int warp = 0; warp_index() == 0 && warp < min_of(kWarps, groups - first); ++warp) {
        const Words<4> sums = load_shared<4>(stage + 16 * (warp * kLanes + lane_index()));
        FARSPAN_UNROLL
        for (int i = 0; i < 4; ++i) totals.at[i] += float_of(sums.at[i]);
      }
    }
    if (warp_index() == 0) store_totals(totals, args.sums, tile, 0, first_row);
  }
};

// The kernel for many tokens, which pass through shared memory a group at a time. A warp has two strips.
template <Number kFormat>
struct WideProduct {
  static constexpr int kThreads = 8 * kLanes;
  static constexpr int kRows = kThreads / kLanes * 2 * kStripRows;
  static constexpr int kTokenBytes = kGroupBytes + 64;  // so that two quads' units lie in different banks
  static constexpr int kStageBytes = kWideTile * kTokenBytes;
  static constexpr int kSharedBytes = 2 * kStageBytes;
  static constexpr int kTokenFragments = kWideTile / 8;
  ProductArgs args;

  FARSPAN_DEVICE void run() const {
    const RowTile tile = args.order.tile(block_index().x);
    if (tile.count == 0) return;
    const MatrixView matrix = args.order.matrices[tile.matrix];
    if (matrix.layout.format != kFormat) return;
    const int first_row = block_index().y * kRows + warp_index() * 2 * kStripRows;
    const int groups = matrix.layout.depth / kGroupColumns;
    // The last strip stands in for one past the end, and both copies store the same totals.
    const int rows[2] = {first_row, min_of(first_row + kStripRows, args.sums.width - kStripRows)};
    const int tokens = first_row < args.sums.width ? tile.count : 0;

    Floats<4> totals[kTokenFragments][2] = {};
    Strip<kFormat> next[2] = {};
    const auto fetch = [&](int group) {
      copy_tokens(tile, group);
      if (tokens == 0) return;
      next[0].load(matrix, rows[0], group);
      next[1].load(matrix, rows[1], group);
    };
    fetch(0);
    FARSPAN_ROLLED
    for (int group = 0; group < groups; ++group) {
      DecodedStrip<kFormat> decoded[2];
      decoded[0].decode(next[0]);
      decoded[1].decode(next[1]);
      wait_for_copies<0>();
      sync_block();
      if (group + 1 < groups) fetch(group + 1);
      FARSPAN_UNROLL
      for (int fragment = 0; fragment < kTokenFragments; ++fragment) {
        if (8 * fragment >= tokens) break;
        const int at =
            group % 2 * kStageBytes + (8 * fragment + quad_index()) * kTokenBytes + 16 * place_in_quad();
        const Words<4> units[4] = {load_shared<4>(at), load_shared<4>(at + 64), load_shared<4>(at + 128),
                                   load_shared<4>(at + 192)};
        const Floats<4> sums[2] = {decoded[0].times(units), decoded[1].times(units)};
        FARSPAN_UNROLL
        for (int i = 0; i < 8; ++i) totals[fragment][i / 4].at[i % 4] += sums[i / 4].at[i % 4];
      }
    }
    FARSPAN_UNROLL
    for (int i = 0; i < 2 * kTokenFragments; ++i) {
      if (tokens != 0) store_totals(totals[i / 2][i % 2], args.sums, tile, i / 2 * 8, rows[i % 2]);
    }
  }

  FARSPAN_DEVICE void copy_tokens(const RowTile& tile, int group) const {
    const int byte = thread_index() % 16 * 16;
    FARSPAN_ROLLED
    for (int token = thread_index() / 16; token < (tile.count + 7) / 8 * 8; token += kThreads / 16) {
      const char* row = args.x.data + (tile.first + min_of(token, tile.count - 1)) * args.x.row_bytes;
      copy_async<16>(group % 2 * kStageBytes + token * kTokenBytes + byte, row + group * kGroupBytes + byte,
                     token < tile.count);
    }
    commit_copies();
  }
};

// The float32 kernel, off the tensor cores. A warp has 4 rows and 8 tokens at a time, and a lane 4 columns of
// each group.
struct ExactProduct {
  static constexpr int kThreads = kStripRows / 4 * kLanes;
  static constexpr int kSharedBytes = 0;
  ProductArgs args;

  FARSPAN_DEVICE void run() const {
    const RowTile tile = args.order.tile(block_index().x);
    if (tile.count == 0) return;
    const MatrixView matrix = args.order.matrices[tile.matrix];
    if (matrix.layout.format != Number::f32) return;
    const int first_row = block_index().y * kStripRows + 4 * warp_index();
    FARSPAN_ROLLED
    for (int first = 0; first < tile.count; first += 8) {
      float sums[kLanes] = {};  // [8, 4]
      add_products(matrix, first_row, tile.first + first, tile.count - first, sums);
      reduce_scatter<kLanes / 2>(sums);
      if (const int token = first + quad_index(); token < tile.count)
        args.sums.data[int64_t{tile.first + token} * args.sums.width + first_row + place_in_quad()] = sums[0];
    }
  }

  FARSPAN_DEVICE void add_products(const MatrixView& matrix, int first_row, int first_token, int tokens,
                                   float (&sums)[kLanes]) const {
    const int fours = matrix.layout.depth / 4;
    const Floats<4>* rows = reinterpret_cast<const Floats<4>*>(matrix.codes) + int64_t{first_row} * fours;
    for (int at = lane_index(); at < fours; at += kLanes) {
      const Floats<4> weights[4] = {rows[at], rows[fours + at], rows[2 * fours + at], rows[3 * fours + at]};
      FARSPAN_UNROLL
      for (int token = 0; token < 8; ++token) {
        if (token >= tokens) break;
        const Floats<4> x =
            reinterpret_cast<const Floats<4>*>(args.x.data + (first_token + token) * args.x.row_bytes)[at];
        FARSPAN_UNROLL
        for (int i = 0; i < 16; ++i) {
          float& sum = sums[4 * token + i % 4];
          sum = fmaf(weights[i % 4].at[i / 4], x.at[i / 4], sum);
        }
      }
    }
  }

  // Leaves in sums[0] of lane i the total of all lanes' sums[i]. Each goes through the same tree.
  template <int kHalf>
  FARSPAN_DEVICE static void reduce_scatter(float (&sums)[kLanes]) {
    const bool upper = (lane_index() & kHalf) != 0;
    FARSPAN_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      const float low = sums[i];
      const float high = sums[kHalf + i];
      sums[i] = (upper ? high : low) + float_of(shuffle(bits_of(upper ? low : high), lane_index() ^ kHalf));
    }
    if constexpr (kHalf > 1) reduce_scatter<kHalf / 2>(sums);
  }
};

template <Number kFormat>
void launch_on_tensor_cores(const ProductArgs& args, int depth, Stream stream) {
  const int tiles = args.order.tile_count;
  if (args.order.tile_rows == kWideTile) {
    constexpr int kRows = WideProduct<kFormat>::kRows;
    return launch(WideProduct<kFormat>{args}, {tiles, (args.sums.width + kRows - 1) / kRows}, stream);
  }
  const Grid grid{tiles, args.sums.width / kStripRows};
  if (depth <= 2 * kGroupColumns) return launch(NarrowProduct<kFormat, 1>{args}, grid, stream);
  launch(NarrowProduct<kFormat, 8>{args}, grid, stream);
}

}  // namespace

void launch_product(Number format, const RowOrder& order, const Operands& x, int depth, const RawSums& sums,
                    Stream stream) {
  const ProductArgs args{order, x, sums};
  if (format == Number::f16) return launch_on_tensor_cores<Number::f16>(args, depth, stream);
  if (format == Number::e4m3) return launch_on_tensor_cores<Number::e4m3>(args, depth, stream);
  if (format == Number::e2m1) return launch_on_tensor_cores<Number::e2m1>(args, depth, stream);
  launch(ExactProduct{args}, {order.tile_count, sums.width / kStripRows}, stream);
}

}  // namespace farspan::cuda
