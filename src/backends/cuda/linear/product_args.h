#pragma once

// The arguments of the kernels behind linear.h, and the calls that launch them. A matrix product has three
// stages: rows are rounded to operands, multiplied into raw sums, and scaled as they are read. None takes an
// empty batch.

#include "backends/cuda/device/number_formats.h"

namespace farspan::cuda {

// A group is the columns that share a scale. A strip is the matrix rows of one mma.
constexpr int kGroupColumns = 128;
constexpr int kStripRows = 16;
constexpr int kNarrowTile = 8;  // rows of input
constexpr int kWideTile = 64;

// How a matrix holds a row, and so how an operand must: `lead` zeros, the inputs, and zeros up to `depth`.
struct RowLayout {
  Number format = Number::f16;  // f32, f16, e4m3 or e2m1
  int lead = 0;                 // where the inputs begin within a scale's columns
  int depth = 0;                // whole groups
};

// A weight is its code, times its scale, times its row's factor. Rows are padded to whole strips.
struct MatrixView {
  RowLayout layout;
  const char* codes = nullptr;
  // [rows, groups]. For e4m3 a float. For e2m1 a byte for each 32 columns: the exponent field of a float16.
  const uint32_t* scales = nullptr;
  const float* factors = nullptr;
  const float* bias = nullptr;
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
  int tile_rows = 0;  // at most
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

// Rows divided by a power of two, their scale. They are float32 for a float32 matrix, and otherwise float16
// in the order in which the matrix's codes are cheapest to decode.
struct Operands {
  char* data = nullptr;
  int64_t row_bytes = 0;
  float* scales = nullptr;
};

// The float32 accumulators of a product, before scales and bias.
struct RawSums {
  float* data = nullptr;  // [rows, width]
  int width = 0;          // whole strips
  const float* scales = nullptr;

  FARSPAN_DEVICE float result(const MatrixView& matrix, int row, int output) const {
    return fmaf(data[int64_t{row} * width + output] * matrix.factors[output], scales[row],
                matrix.bias[output]);
  }
};

// Dense rows [count, width] of a float format become a matrix's own, and their scales its factors.
void launch_round_weights(const char* rows, Number number, int count, int width, const RowLayout& layout,
                          const Operands& to, Stream stream);
// x is [T, matrices, width].
void launch_round_inputs(const RowOrder& order, Rows<const float> x, int width, const Operands& to,
                         Stream stream);
// Applies SwiGLU to the results [gate | up], each `width` wide, of the matrices `gate_up`.
void launch_round_gated(const RowOrder& order, const MatrixView* gate_up, const RawSums& sums, int width,
                        float limit, const Operands& to, Stream stream);

// Multiplies by those matrices that have `format`. Each group's sum starts from zero, and groups are added in
// order, so the size of a tile does not change a bit. `depth` is the largest.
void launch_product(Number format, const RowOrder& order, const Operands& x, int depth, const RawSums& sums,
                    Stream stream);

// out is [T, matrices, width].
void launch_write_results(const RowOrder& order, const RawSums& sums, int width, bool add, Rows<float> out,
                          Stream stream);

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
void launch_add_choices(const RowOrder& order, const Choices& choices, const RawSums& sums, int width,
                        Rows<float> out, Stream stream);

// Makes each float16 row [count, depth] the same noise. Here and below `count` is a multiple of 16.
void launch_fill_probe(char* rows, int count, int depth, Stream stream);
// Sets the flag if a row of `sums` [count, width] has other bits than `expected`.
void launch_compare_rows(const float* sums, int count, int width, const float* expected, int32_t* differs,
                         Stream stream);

}  // namespace farspan::cuda
