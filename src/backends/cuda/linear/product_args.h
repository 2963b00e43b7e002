#pragma once

// The arguments of the kernels behind linear.h, and the calls that launch them. None takes an empty batch.
//
// On tensor cores, a sum is one chain of mma over the positions of an operand, in order. So its bits are the
// same in every kernel, and in those of cuBLASLt's algorithms that pass the probe.

#include "backends/cuda/device/number_formats.h"

// The host may call such a function too.
#ifdef __CUDACC__
#define FARSPAN_CONSTEXPR __host__ __device__ constexpr
#else
#define FARSPAN_CONSTEXPR constexpr
#endif

namespace farspan::cuda {

// A strip is the matrix rows of one mma, and a tile is so many columns of a strip.
constexpr int kStripRows = 16;
constexpr int kTileColumns = 256;
// The rows of input that a block takes at most.
constexpr int kNarrowRows = 2;
constexpr int kWideRows = 64;

// A codec says how a tile is stored. The first are the block types, in the order of BlockType. Kernels are
// C++17, and so cannot read that table.
constexpr int kFp8Codec = 29;
constexpr int kFloat16Codec = kFp8Codec + 1;

// A tile of blocks has the bodies of its rows' blocks, which are whole words, and then their other bytes.
struct BlockShape {
  int columns = 0;
  int bytes = 0;
  int lead = 0;  // the bytes before the body
  int body = 0;

  FARSPAN_CONSTEXPR int tile_bytes() const { return kStripRows * (kTileColumns / columns) * bytes; }
};
BlockShape block_shape_of(int codec);

// In shared memory a row of float16 is an odd number of 16 bytes, which spreads 8 rows over all banks.
constexpr int kHalfRowBytes = 2 * kTileColumns + 16;
constexpr int kHalfTileBytes = kStripRows * kHalfRowBytes;

enum class Holding : uint8_t { float32, float16, blocks };

// How a matrix holds a row, and so how an operand must.
struct RowLayout {
  Holding holding = Holding::float16;
  int depth = 0;  // the columns with their padding: a multiple of 64, or for blocks whole tiles
  // Optional [depth]: the input that each column stands for, or -1. Otherwise the inputs come first.
  const int32_t* sources = nullptr;
};

// Adjacent strips of one codec. Floats lie row by row, and blocks tile by tile.
struct Run {
  int codec = kFloat16Codec;
  int first_strip = 0;
  int strips = 0;
  int tile_bytes = kHalfTileBytes;  // a tile's size in shared memory
  char* codes = nullptr;
  const uint32_t* book = nullptr;  // the code book, for a type that has one
};
constexpr int kMaxRuns = 3;

// A weight is its float16 value times its row's factor. Rows are padded to whole strips.
struct MatrixView {
  RowLayout layout;
  Run runs[kMaxRuns];    // any that are not needed have no strips
  float* ups = nullptr;  // for blocks: a power of two for each row, which brings its scales into range
  float* factors = nullptr;
  const float* bias = nullptr;  // optional

  FARSPAN_DEVICE const Run& run_of(int strip) const {
    const auto is_past = [&](int run) { return strip >= runs[run].first_strip + runs[run].strips; };
    return runs[is_past(0) ? is_past(1) ? 2 : 1 : 0];
  }
};

// Adjacent input rows that are multiplied by one matrix. `count` may be 0.
struct alignas(16) RowTile {
  int matrix;
  int first;
  int count;
};

struct alignas(8) RowOrigin {
  int matrix;
  int token;
};

// Rows in the order of their matrices. Without `origins` and `tiles`, each matrix meets every token.
struct RowOrder {
  const MatrixView* matrices = nullptr;
  const RowOrigin* origins = nullptr;
  const RowTile* tiles = nullptr;
  int tokens = 0;
  int rows = 0;
  int tile_rows = 0;  // the most rows in a tile; a power of two
  int tile_count = 0;

  FARSPAN_DEVICE RowOrigin origin_of(int row) const {
    return origins ? origins[row] : RowOrigin{row / tokens, row % tokens};
  }
  FARSPAN_DEVICE RowTile tile(int index) const {
    if (tiles) return tiles[index];
    const int each = (tokens + tile_rows - 1) / tile_rows;
    const int token = index % each * tile_rows;
    return {index / each, index / each * tokens + token, min_of(tile_rows, tokens - token)};
  }
};

// A float32 row for each row of an order: a tensor [T, matrices, width], or scratch [rows, width].
template <class T>
struct OrderedRows {
  Rows<T> rows;
  int width = 0;
  bool is_scratch = false;

  FARSPAN_DEVICE T* at(const RowOrder& order, int row) const {
    if (is_scratch) return rows.at(row);
    const RowOrigin origin = order.origin_of(row);
    return rows.at(origin.token, origin.matrix);
  }
  // Whether each row is whole vectors of four values.
  bool is_aligned() const {
    return reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 &&
           (rows.token_stride | rows.head_stride | width) % 4 == 0;
  }
};

struct Inputs {
  OrderedRows<const float> x;
  // The weight of an RMS norm that comes first, if any. Rows are then aligned and wider than a warp's.
  const float* norm = nullptr;
  float eps = 0;
};

// Rows divided by a power of two, their scale. They are float32 for a float32 matrix, and otherwise float16.
struct Operands {
  char* data = nullptr;
  int64_t row_bytes = 0;
  float* scales = nullptr;
};

FARSPAN_DEVICE float result_of(float sum, float factor, float scale, float bias) {
  return fmaf(sum * factor, scale, bias);
}

// Comparisons keep a NaN, which fminf would drop.
FARSPAN_DEVICE float swiglu(float gate, float up, float limit) {
  const auto capped = [&](float value) { return value > limit ? limit : value; };
  return capped(gate) / (1 + expf(-capped(gate))) * -capped(-capped(up));
}

struct Results {
  OrderedRows<float> out;
  bool add = false;
  // Optional, for a lone matrix; see Backend::mark_non_finite.
  int32_t* marks = nullptr;
  int32_t mark = 0;

  // `earlier` is what the place holds, and is needed only to add.
  FARSPAN_DEVICE float settle(float result, float earlier, int row) const {
    if (add) result += earlier;
    if (marks && !(fabsf(result) < INFINITY) && marks[row] == 0) marks[row] = mark;
    return result;
  }
};

// Scratch [rows, pitch] that holds results, or with `factors` the raw sums of a lone matrix.
struct Sums {
  float* data = nullptr;
  int pitch = 0;  // whole strips
  const float* factors = nullptr;
  const float* bias = nullptr;
  const float* scales = nullptr;
};

// Dense rows [count, width] of a float format become a matrix's own, and their scales its factors.
void launch_round_weights(const char* rows, Number number, int count, int width, const RowLayout& layout,
                          const Operands& to, Stream stream);
// `gathers` says whether any matrix's layout has sources.
void launch_round_inputs(const RowOrder& order, const Inputs& inputs, bool gathers, const Operands& to,
                         Stream stream);
// Applies SwiGLU to [gate | up], each `width` wide.
void launch_round_gated(const RowOrder& order, const Sums& sums, int width, float limit, bool gathers,
                        const Operands& to, Stream stream);
void launch_write_results(const RowOrder& order, const Sums& sums, const Results& results, Stream stream);

// What a launch must know of the matrices of an order.
struct ProductShape {
  int strips = 0;
  int depth = 0;       // the largest, as are the next two
  int tile_bytes = 0;  // a tile's size in shared memory
  int runs = 0;
  int processors = 0;  // the GPU's
};

// The kernel for decode rounds its inputs itself, which must be aligned. No matrix may be float32 or have
// sources. With `gates`, a matrix is one run of [gate | up], each whole strips, and the results are SwiGLU's.
struct NarrowArgs {
  RowOrder order;
  Inputs inputs;
  Results results;
  bool gates = false;
  float limit = 0;
};
bool fits_narrow_product(const ProductShape& shape, int rows);
void launch_narrow_product(const NarrowArgs& args, const ProductShape& shape, Stream stream);

// The first multiplies by the matrices that are not float32, and the second by those that are.
struct ProductArgs {
  RowOrder order;
  Operands x;
  Results results;
};
void launch_wide_product(const ProductArgs& args, const ProductShape& shape, Stream stream);
void launch_exact_product(const ProductArgs& args, const ProductShape& shape, Stream stream);

// Dense rows of whole blocks become rows [first_row, first_row + count) of a run, which starts as zeros.
void launch_place_blocks(const char* rows, int first_row, int count, int blocks, const Run& run, int depth,
                         Stream stream);
// Sets the matrix's `ups`, and divides its factors by them. A row with a scale that is not finite gets NaN.
void launch_scale_rows(const MatrixView* matrix, int strips, Stream stream);
// Writes some strips of blocks as float16 [rows, depth], in the order of an operand.
void launch_expand(const MatrixView* matrix, int first_strip, int strips, int depth, char* out,
                   Stream stream);
// out[t] is row ids[t] of a matrix of blocks without sources, with no rounding to float16.
void launch_take_block_rows(const MatrixView* matrix, const int32_t* ids, int tokens, int width,
                            Rows<float> out, Stream stream);

// The router's choices for a batch. This rank holds experts [first_held, first_held + held).
struct Choices {
  Rows<const int32_t> experts;  // [T, top_k]
  Rows<const float> weights;
  int32_t* rows = nullptr;  // [T, top_k]: where each comes in the order
  int top_k = 0;
  int first_held = 0;
  int held = 0;

  // Returns an index among the experts that this rank holds, or `held` for another rank's expert.
  FARSPAN_DEVICE int expert(int token, int choice) const {
    const int index = experts.at(token)[choice] - first_held;
    return index < 0 ? held : min_of(index, held);
  }
};
// Fills choices.rows, `origins` and `tiles`, which are the order's. The choices of other ranks' experts come
// last, and are in no tile. `starts` [held + 2] is scratch.
void launch_sort_choices(const RowOrder& order, const Choices& choices, int32_t* starts, RowOrigin* origins,
                         RowTile* tiles, Stream stream);
void launch_add_choices(int tokens, const Choices& choices, const OrderedRows<float>& results,
                        Rows<float> out, Stream stream);

// Fills float16 [count, depth] with noise, in each row the same unless they are to `differ`. Here and below
// `count` is a multiple of 16.
void launch_fill_probe(char* rows, int count, int depth, bool differ, Stream stream);
// Multiplies one such row by float16 weights [outputs, depth], as our kernels do.
void launch_multiply_probe(const char* row, const void* weights, int outputs, int depth, float* sums,
                           Stream stream);
// Sets the flag if a row of `sums` [count, pitch] does not begin with the bits of `expected` [outputs].
void launch_compare_rows(const float* sums, int count, int pitch, const float* expected, int outputs,
                         int32_t* differs, Stream stream);

}  // namespace farspan::cuda
