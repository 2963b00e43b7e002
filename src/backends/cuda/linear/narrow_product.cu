// The product for decode, where reading the weights is all the cost. There is about one block for each
// multiprocessor. It starts to fetch its weights while the kernel before it still runs, and rounds the inputs
// itself. After that its warps never meet: each streams its own strips through a ring of its own.

#include <algorithm>

#include "backends/cuda/linear/operand_rows.h"
#include "backends/cuda/linear/tiles.h"

namespace farspan::cuda {
namespace {

constexpr int kOperands = kNarrowRows * kRoundingBytes;  // their offset in shared memory
constexpr int kMinWarps = 2;
// The slots of a ring. Only long operands leave fewer than the usual number.
constexpr int kMinSlots = 2;
constexpr int kUsualSlots = 3;
constexpr int kMaxSlots = 16;

FARSPAN_CONSTEXPR int whole_tiles(int depth) { return (depth + kTileColumns - 1) / kTileColumns; }
FARSPAN_CONSTEXPR int operand_pitch(int depth) { return 2 * kTileColumns * whole_tiles(depth) + 16; }
FARSPAN_CONSTEXPR int first_ring(int depth, int rows) {
  return (kOperands + rows * operand_pitch(depth) + 127) / 128 * 128;
}

// How the strips are spread. A unit is a strip, or with gates a strip of the gate and its strip of up.
struct Spread {
  int warps;  // those of a block that have strips
  int units;  // units that one warp takes
  int rings;  // their offset in shared memory
  int slots;
  int slot_bytes;
};

// A warp's strips, which count within their run. They are first, first + step, first + 1, first + 1 + step...
// with gates, and adjacent without.
struct Strips {
  const Run* run;
  int first;
  int count;
  int step;

  FARSPAN_DEVICE int at(int index) const {
    return first + (step == 0 ? index : index / 2 + index % 2 * step);
  }
};

// A slot is filled again as soon as it has been read.
class TileRing {
 public:
  FARSPAN_DEVICE TileRing(const Strips& strips, int depth, const Spread& spread, int warp)
      : strips_(strips),
        spread_(spread),
        depth_(depth),
        copier_(*strips.run, depth, strips.first),
        begin_(spread.rings + warp * spread.slots * spread.slot_bytes),
        offset_(begin_) {
    if (strips.count == 0) return;
    const Run run = *strips.run;
    FARSPAN_ROLLED
    for (int slot = 0; slot < spread.slots; ++slot) refill(run);
  }

  // Returns the offset of the next tile.
  FARSPAN_DEVICE int wait() const {
    wait_for_all_but(spread_.slots - 1);
    sync_warp();
    return offset_;
  }

  template <class Codec>
  FARSPAN_DEVICE void refill(const Codec& codec) {
    sync_warp();
    copier_.copy(codec, offset_);
    commit_copies();
    offset_ += spread_.slot_bytes;
    if (offset_ == begin_ + spread_.slots * spread_.slot_bytes) offset_ = begin_;
    if (copier_.has_ended() && strip_ + 1 < strips_.count)
      copier_ = {*strips_.run, depth_, strips_.at(++strip_)};
  }

 private:
  const Strips& strips_;
  const Spread& spread_;
  int depth_;
  TileCopier copier_;
  int strip_ = 0;  // the copier's
  int begin_;
  int offset_;
};

struct NarrowProduct {
  static constexpr int kThreads = kRowWarps * kLanes;
  static constexpr int kSharedBytes = kMaxSharedBytes;
  static constexpr bool kStartsEarly = true;
  static constexpr int kBlocksAtOnce = 2;
  NarrowArgs args;
  Spread spread;

  FARSPAN_DEVICE void run() const {
    let_next_kernel_start();
    // An earlier kernel lists the tiles of experts.
    if (args.order.tiles) wait_for_earlier_kernels();
    const RowTile tile = args.order.tile(block_index().y);
    if (tile.count == 0) return wait_for_earlier_kernels();
    const MatrixView& matrix = args.order.matrices[tile.matrix];
    const RowLayout layout = matrix.layout;
    const int warp = uniform(warp_index());
    const Strips strips = own_strips(matrix, warp);
    TileRing ring(strips, layout.depth, spread, warp);
    const int codec_number = strips.run->codec;
    const uint32_t* book = strips.run->book;
    float next_ups[2] = {};
    load_ups(matrix, strips, 0, next_ups);
    for (int at = 32 * thread_index(); args.inputs.norm && at < args.inputs.x.width; at += 32 * kThreads)
      prefetch(args.inputs.norm + at);

    wait_for_earlier_kernels();
    // The two rows take the columns of an mma in turn. So all lanes of a quad get the same four sums, and
    // each stores one.
    const auto own = static_cast<int>(place_in_quad());
    const float scale = round_inputs(tile, layout, own % 2);
    sync_block();

    const int tiles = whole_tiles(layout.depth);
    const int operand =
        kOperands + min_of(own % 2, tile.count - 1) * operand_pitch(layout.depth) + lane_index() / 8 * 16;
    FARSPAN_ROLLED
    for (int index = 0; index < strips.count; ++index) {
      // These loads wait behind the sums. A gate's results are kept in the places of SwiGLU's.
      const int row = (strips.run->first_strip + strips.at(index)) * kStripRows + quad_index() + own / 2 * 8;
      const bool is_up = args.gates && index % 2 == 1;
      const int output = is_up ? row - strips.step * kStripRows : row;
      const bool exists = own % 2 < tile.count && output < args.results.out.width;
      float* place = exists ? args.results.out.at(args.order, tile.first + own % 2) + output : nullptr;
      const float earlier = exists && (is_up || args.results.add) ? *place : 0.0F;
      const float factor = matrix.factors[row];
      const float bias = matrix.bias ? matrix.bias[row] : 0.0F;
      const float ups[2] = {next_ups[0], next_ups[1]};
      load_ups(matrix, strips, index + 1, next_ups);

      float sums[1][4] = {};
      with_codec(codec_number, [&](auto codec) {
        FARSPAN_ROLLED
        for (int at = 0; at < tiles; ++at) {
          Fragments weights;
          decode_tile(codec, ring.wait(), book, ups, weights);
          multiply_tile<1>(weights, operand + 2 * kTileColumns * at, sums);
          ring.refill(codec);
        }
      });
      if (place == nullptr) continue;
      const float sum = own < 2 ? (own == 0 ? sums[0][0] : sums[0][1]) : (own == 2 ? sums[0][2] : sums[0][3]);
      const float result = result_of(sum, factor, scale, bias);
      *place = is_up ? swiglu(earlier, result, args.limit)
                     : args.results.settle(result, earlier, tile.first + own % 2);
    }
  }

  // A warp stays within one run.
  FARSPAN_DEVICE Strips own_strips(const MatrixView& matrix, int warp) const {
    Strips own{matrix.runs, 0, 0, 0};
    if (warp >= spread.warps) return own;
    int first = (block_index().x * spread.warps + warp) * spread.units;
    FARSPAN_UNROLL
    for (const Run& run : matrix.runs) {
      const int units = args.gates ? run.strips / 2 : run.strips;
      if (first >= 0 && first < units)
        own = {&run, first, min_of(spread.units, units - first) * (args.gates ? 2 : 1),
               args.gates ? units : 0};
      first -= (units + spread.units - 1) / spread.units * spread.units;
    }
    return own;
  }

  FARSPAN_DEVICE static void load_ups(const MatrixView& matrix, const Strips& strips, int index,
                                      float (&ups)[2]) {
    if (!matrix.ups || index >= strips.count) return;
    const float* own = matrix.ups + (strips.run->first_strip + strips.at(index)) * kStripRows + quad_index();
    ups[0] = own[0];
    ups[1] = own[8];
  }

  // Returns the scale of row `wanted`.
  FARSPAN_DEVICE float round_inputs(const RowTile& tile, const RowLayout& layout, int wanted) const {
    float its_scale = 0;
    const int columns = whole_tiles(layout.depth) * kTileColumns;
    FARSPAN_ROLLED
    for (int row = 0; row < tile.count; ++row) {
      const float* x = args.inputs.x.at(args.order, tile.first + row);
      const auto store = [&](int column, const Floats<4>& chunk) {
        put_halves(layout.holding, column, chunk, [&](int index, auto words) {
          store_shared(kOperands + row * operand_pitch(layout.depth) + 4 * index, words);
        });
      };
      const int offset = row * kRoundingBytes;
      const int width = args.inputs.x.width;
      const float scale =
          args.inputs.norm  ? round_normalised<5>(x, args.inputs, columns, false, offset, store)
          : columns <= 4096 ? round_plain<kRowWarps, 4>(x, width, columns, false, offset, store)
                            : round_plain<kRowWarps, 12>(x, width, columns, false, offset, store);
      if (row == wanted) its_scale = scale;
    }
    return its_scale;
  }
};

}  // namespace

bool fits_narrow_product(const ProductShape& shape, int rows) {
  return rows <= kNarrowRows &&
         first_ring(shape.depth, rows) + kMinWarps * kMinSlots * shape.tile_bytes <= kMaxSharedBytes;
}

void launch_narrow_product(const NarrowArgs& args, const ProductShape& shape, Stream stream) {
  const auto parts = [](int whole, int each) { return (whole + each - 1) / each; };
  const int rings = first_ring(shape.depth, args.order.tile_rows);
  const int tiles_that_fit = (kMaxSharedBytes - rings) / shape.tile_bytes;
  const int blocks = std::max(1, shape.processors / args.order.tile_count);
  const int max_warps = std::clamp(tiles_that_fit / kUsualSlots, kMinWarps, kRowWarps);
  const int units = args.gates ? shape.strips / 2 : shape.strips;
  const int each = parts(units, blocks * max_warps);
  const int all_warps = parts(units, each) + (each > 1 ? shape.runs - 1 : 0);
  const int warps = std::min(max_warps, parts(all_warps, blocks));
  const Spread spread{warps, each, rings, std::min(kMaxSlots, tiles_that_fit / warps), shape.tile_bytes};
  launch(NarrowProduct{args, spread}, {parts(all_warps, warps), args.order.tile_count}, stream);
}

}  // namespace farspan::cuda
