// The kernels that put blocks into tiles, and that read tiles other than to multiply them.

#include "backends/cuda/device/half_range.h"
#include "backends/cuda/device/partition.h"
#include "backends/cuda/linear/tiles.h"

namespace farspan::cuda {
namespace {

// A thread has one byte.
struct PlaceBlocks {
  static constexpr int kThreads = Partition::kThreads;
  static constexpr int kSharedBytes = 0;
  Partition partition;
  const char* rows;
  int first_row;
  int row_bytes;
  BlockShape shape;
  int tiles;  // tiles in one strip
  char* codes;

  FARSPAN_DEVICE void run() const {
    const Partition::Coord coord = partition.coord();
    if (!coord.inside) return;
    const int row = first_row + coord.token;
    const int in_tile = kTileColumns / shape.columns;
    const int in_row = coord.unit / shape.bytes;
    const int block = row % kStripRows * in_tile + in_row % in_tile;
    const int byte = coord.unit % shape.bytes;
    const int other = kStripRows * in_tile * shape.body + block * (shape.bytes - shape.body);
    const int at = byte < shape.lead                ? other + byte
                   : byte < shape.lead + shape.body ? block * shape.body + byte - shape.lead
                                                    : other + byte - shape.body;
    codes[(int64_t{row / kStripRows} * tiles + in_row / in_tile) * shape.tile_bytes() + at] =
        rows[int64_t{coord.token} * row_bytes + coord.unit];
  }
};

// A block is one warp, which reads a tile at the start of its shared memory.
struct TileKernel {
  static constexpr int kThreads = kLanes;
  static constexpr int kSharedBytes = kMaxBlockTileBytes;
  const MatrixView* matrix;

  FARSPAN_DEVICE void load(const Run& run, int strip, int tile) const {
    sync_warp();
    TileCopier(run, matrix->layout.depth, strip - run.first_strip, tile).copy(run, 0);
    commit_copies();
    wait_for_copies<0>();
    sync_warp();
  }
};

// Two lanes share a row.
struct ScaleRows : TileKernel {
  FARSPAN_DEVICE void run() const {
    const int strip = block_index().x;
    const Run run = matrix->run_of(strip);
    uint32_t amax = 0;
    float factor = 1;
    for (int i = 0; i < matrix->layout.depth / 32; ++i) {
      if (i % 8 == 0) load(run, strip, i / 8);
      with_block_codec(run.codec, [&](auto codec) {
        using Codec = decltype(codec);
        const codecs::Group group =
            group_at<Codec>(0, lane_index() / 2, {place_in_quad() % 2 + i % 8 * 2, 1, 0}, run.book);
        amax = update_amax(amax, fabsf(group.scale) * Codec::kTop + fabsf(group.shift));
        factor = Codec::kFactor;
      });
    }
    const HalfRange range(reduce<2>(amax, [](uint32_t a, uint32_t b) { return a > b ? a : b; }));
    if (lane_index() % 2 != 0) return;
    const int row = strip * kStripRows + lane_index() / 2;
    matrix->ups[row] = range.up;
    matrix->factors[row] *= range.down * factor;
  }
};

// The weights pass through shared memory again, so that each row is stored in one piece.
struct Expand : TileKernel {
  static constexpr int kSharedBytes = kHalfTileBytes;
  int first_strip;
  char* out;

  FARSPAN_DEVICE void run() const {
    const int strip = first_strip + block_index().y;
    const Run run = matrix->run_of(strip);
    const float* own = matrix->ups + strip * kStripRows + quad_index();
    const float ups[2] = {own[0], own[8]};
    load(run, strip, block_index().x);
    Fragments weights = {};
    with_block_codec(run.codec, [&](auto codec) { decode_tile(codec, 0, run.book, ups, weights); });
    sync_warp();
    FARSPAN_UNROLL
    for (int i = 0; i < 4 * kTileSteps; ++i) {
      const int word = i / 2 * 4 + static_cast<int>(place_in_quad());
      store_shared<1>((quad_index() + i % 2 * 8) * kHalfRowBytes + 4 * word, {{weights[i / 4].at[i % 4]}});
    }
    sync_warp();
    const int64_t row_bytes = 2 * matrix->layout.depth;
    char* to = out + block_index().y * kStripRows * row_bytes + 2 * kTileColumns * block_index().x +
               16 * lane_index();
    FARSPAN_UNROLL
    for (int row = 0; row < kStripRows; ++row)
      *reinterpret_cast<Words<4>*>(to + row * row_bytes) =
          load_shared<4>(row * kHalfRowBytes + 16 * lane_index());
  }
};

// Sixteen lanes have a group each.
struct TakeBlockRows : TileKernel {
  const int32_t* ids;
  int width;
  Rows<float> out;

  FARSPAN_DEVICE void run() const {
    const int row = ids[block_index().x];
    const Run run = matrix->runs[0];
    load(run, row / kStripRows, block_index().y);
    if (lane_index() >= 16) return;
    codecs::Group group{};
    with_block_codec(run.codec, [&](auto codec) {
      group = group_at<decltype(codec)>(0, row % kStripRows, {static_cast<unsigned>(lane_index()), 1, 0},
                                        run.book);
    });
    const float factor = matrix->factors[row] * matrix->ups[row];
    const auto half = [](uint32_t pair, int i) {
      return unpack(Half::f16, static_cast<uint16_t>(pair >> 16 * i));
    };
    FARSPAN_UNROLL
    for (int i = 0; i < 16; ++i) {
      const float value = half(group.pairs[i / 4 * 2 + i % 2], i / 2 % 2) - half(group.offset, 0);
      const int column = block_index().y * kTileColumns + 16 * lane_index() + i;
      if (column < width) out.at(block_index().x)[column] = fmaf(group.scale, value, group.shift) * factor;
    }
  }
};

}  // namespace

BlockShape block_shape_of(int codec) {
#define FARSPAN_CASE(number, ...) codecs::__VA_ARGS__::shape(),
  static constexpr BlockShape kShapes[] = {FARSPAN_BLOCK_CODECS(FARSPAN_CASE)};
#undef FARSPAN_CASE
  static_assert(sizeof(kShapes) == (kFp8Codec + 1) * sizeof(BlockShape), "each block type needs a codec");
  return kShapes[codec];
}

void launch_place_blocks(const char* rows, int first_row, int count, int blocks, const Run& run, int depth,
                         Stream stream) {
  const BlockShape shape = block_shape_of(run.codec);
  const Partition partition(count, 1, int64_t{blocks} * shape.bytes);
  launch(
      PlaceBlocks{partition, rows, first_row, blocks * shape.bytes, shape, depth / kTileColumns, run.codes},
      partition.grid(), stream);
}

void launch_scale_rows(const MatrixView* matrix, int strips, Stream stream) {
  launch(ScaleRows{{matrix}}, {strips}, stream);
}

void launch_expand(const MatrixView* matrix, int first_strip, int strips, int depth, char* out,
                   Stream stream) {
  launch(Expand{{matrix}, first_strip, out}, {depth / kTileColumns, strips}, stream);
}

void launch_take_block_rows(const MatrixView* matrix, const int32_t* ids, int tokens, int width,
                            Rows<float> out, Stream stream) {
  launch(TakeBlockRows{{matrix}, ids, width, out}, {tokens, (width + kTileColumns - 1) / kTileColumns},
         stream);
}

}  // namespace farspan::cuda
