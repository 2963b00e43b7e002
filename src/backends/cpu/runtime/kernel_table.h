#pragma once

// The single-threaded inner kernels, which kernels/ defines once and isa/ compiles for each instruction set.

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "backends/cpu/layout.h"
#include "farspan/tensor.h"
#include "formats/block_type.h"
#include "formats/weight_format.h"
#include "ops/recurrence.h"
#include "ops/row_maths.h"

namespace farspan::cpu {

// The kernels read and write arrays marked "padded" in whole vectors, up to a multiple of this.
constexpr int64_t kPadding = 32;

// The rows of a linear layer's input, rounded.
struct LeftRows {
  Word* words = nullptr;    // [groups, rows, Geometry::left_stride()]
  float* scales = nullptr;  // [groups, rows]
  int64_t rows = 0;
  // Products with blocks have these in place of `scales`; see kernels/block_inputs.h.
  Word* residuals = nullptr;    // like `words`
  uint16_t* refined = nullptr;  // [groups, rows]: a bit for each unit that begins a refined group
  float* arranged = nullptr;    // optional [rows, columns]: the floats in the order of the stored columns
};

// Rounds one row of LeftRows from `inputs` floats times optional factors.
using RowRounder = void (*)(const float* x, int64_t inputs, const float* factors, const LeftRows& left,
                            int64_t row);

// Some rows times one panel.
struct PanelProduct {
  LeftRows left;
  int64_t first_row = 0;
  int64_t end_row = 0;
  int64_t inputs = 0;
  int64_t group_channels = kGroupChannels;
  const Word* panel = nullptr;  // the panel's start in the first plane; see layout.h
  int64_t plane_stride = 0;
  const float* bias = nullptr;  // optional [64]
  float* out = nullptr;         // the first row, at the panel's first column
  int64_t out_stride = 0;
  int64_t columns = 0;  // at most 64
  bool add = false;
  const std::byte* next = nullptr;  // the blocks to prefetch
};

// Unless a row is whole slices, the kernels may read so far past its end.
constexpr int64_t kMaxOverreadBytes = 32;

// The weights of one panel, as rows of blocks. There are whole strips of rows.
struct BlockRows {
  BlockType type;
  const std::byte* first = nullptr;
  int64_t stride = 0;
  float factor = 1;
  const int32_t* places = nullptr;  // optional [64]: the column of `out` and `bias` that each row gives
};

// Quantised weights for the columns of one product. Those past the last repeat it.
struct CodedRows {
  DType scale_dtype;
  int64_t inputs;
  // These are in bytes. The rows that are read next mostly follow these.
  int64_t row_stride;
  int64_t scales_stride;
  const std::byte* codes[kPanelColumns];
  const std::byte* scales[kPanelColumns];
};

// With so many left rows at most, quantised weights are not worth packing.
constexpr int kMaxCodedRows = 4;

// The rows of a Partial that one task works on.
struct SoftmaxRows {
  float* max = nullptr;     // [rows], padded
  float* sum = nullptr;     // [rows], padded
  float* values = nullptr;  // [rows, stride]; zeros while empty
  int64_t stride = 0;       // a multiple of kPanelColumns
};

struct KeyRange {
  int32_t begin = 0;
  int32_t end = 0;
};

// A row block is at most so many query rows, which go through scores, softmax and values together. This is a
// multiple of every kLanes.
constexpr int64_t kRowBlockRows = 160;

// Prefetches into the second-level cache.
inline void prefetch_lines(const void* start, int64_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  for (uintptr_t line = address & -kLineBytes; line < address + bytes; line += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
}

// Some queries against one tile of keys.
struct TileAttention {
  BlockLayout layout;
  int64_t rows = 0;
  const Word* queries = nullptr;  // [rows, query_stride], giving scores in base 2
  int64_t query_stride = 0;
  const float* query_scales = nullptr;  // [rows]
  const KeyRange* ranges = nullptr;     // [rows], counted from the tile's first key and within it
  // [kTileBlocks]. All are readable; between the first and last key that any row sees, all rows are written.
  const Word* const* blocks = nullptr;
  const Word* const* next_blocks = nullptr;  // optional [kTileBlocks] to prefetch
  SoftmaxRows state;
};

constexpr int64_t kMaxStreamedRows = 8;  // query rows for each KV head
constexpr int64_t kMaxStreamedHeads = 8;
constexpr int64_t kMaxStreamedWidth = 512;  // of values

// One tile's rows of bf16 or f16, where they lie. All are readable.
struct StreamedRows {
  DType dtype = DType::bf16;
  int64_t heads = 1;  // among which the queries are divided in order
  int64_t key_head_bytes = 0;
  int64_t value_head_bytes = 0;
  const std::byte* keys[kTileKeys];
  const std::byte* values[kTileKeys];
  const std::byte* next_keys[kTileKeys];  // the next tile's keys, to prefetch
};

// The heads of one index query against one tile of keys.
struct TileIndex {
  BlockLayout layout;
  int64_t heads = 0;
  const Word* queries = nullptr;  // [heads, query_stride]
  int64_t query_stride = 0;
  const float* factors = nullptr;  // [heads]: weight times scale
  const Word* const* blocks = nullptr;
  KeyRange keys;
  float* scores = nullptr;  // [kTileKeys]; right within `keys`
};

// The addresses of some rows' codes and scales, for one Channels of RowPages.
struct StoredRows {
  DType dtype = DType::f32;
  DType scale_dtype = DType::f32;
  int64_t width = 0;  // 0: absent
  int64_t group = 0;
  const std::byte* const* codes = nullptr;
  const std::byte* const* scales = nullptr;  // optional
};

constexpr int64_t kPrefetchRows = 32;

// A widened row has a line more than the padding needs, to spread the rows over the cache's sets.
constexpr int64_t widened_stride(const BlockLayout& layout) {
  return round_up(std::max(layout.key_width, layout.value_width), kPadding) + kStripColumns;
}

// The parts of RowPages, with kPrefetchRows rows more than are packed.
struct BlockPacking {
  BlockLayout layout;
  StoredRows key{};
  StoredRows key_rope{};
  StoredRows value{};
  int64_t blocks = 0;
  float* widened = nullptr;  // scratch [kBlockRows, widened_stride]
  Word* out = nullptr;
};

// One row of a Partial.
struct SoftmaxRow {
  float* max = nullptr;
  float* sum = nullptr;
  float* values = nullptr;
};

// Sums over some groups of weights: of the square of each one's peak, and of its mean square.
struct WeightSpread {
  float peaks = 0;
  float means = 0;

  void operator+=(const WeightSpread& other) {
    peaks += other.peaks;
    means += other.means;
  }
};

// All that the back end knows of one weight format. The files of codecs/ define them.
// In every kernel, `factors` are optional, and multiply the channels before rounding.
struct MatrixCodec {
  WeightFormat format;
  std::string_view name;  // for stats()["kernels"]
  Geometry geometry;      // the layout of the format's panels, and of the rounded inputs
  int64_t group_channels = geometry.group_channels;
  RowRounder round_row = nullptr;
  void (*multiply_panel)(const PanelProduct& product) = nullptr;

  // A format that is made from floats has the next three.
  // Packs a strip from 16 rows of any float format and alignment. With a `max_spread` it adds to `spread`, if
  // given.
  void (*pack_floats)(const std::byte* const* rows, DType dtype, int64_t width, const float* factors,
                      Word* strip, WeightSpread* spread) = nullptr;
  bool balances = false;  // whether it rounds, so that a balance of the inputs helps
  float max_spread = 0;   // if set, a matrix whose WeightSpread has a larger ratio takes 16 bits instead

  // A coded format has the rest, and reads the checkpoint at each use.
  void (*pack_codes)(const CodedRows& rows, int64_t column, Word* strips) = nullptr;
  // Up to kMaxCodedRows left rows are rounded into a form of their own, and multiplied without packing.
  RowRounder round_for_codes = nullptr;
  int64_t coded_left_stride = 0;
  void (*multiply_codes)(const CodedRows& rows, const PanelProduct& product) = nullptr;
  // Set if there is a code for NaN, which the kernels would read as a number.
  bool (*has_nan)(std::span<const std::byte> codes) = nullptr;
};

// The kernels of one type of blocks, for inputs in 8 bits or in 16. Codecs with the same `round_row` can
// share their inputs.
struct BlockCodec {
  int64_t left_stride = 0;  // the words of one row's slice
  bool refines = false;
  void (*round_row)(const float* x, int64_t inputs, const LeftRows& left, int64_t row) = nullptr;
  void (*multiply_panel)(const BlockRows& weights, const PanelProduct& product) = nullptr;
};

// The kernels of one cache format's packed blocks.
struct PageCodec {
  CacheFormat format;
  std::string_view name;  // for stats()["kernels"]
  bool rounds = true;
  // Rounds a query, times `multiplier`, into padded `out`. Returns its scale.
  float (*round_query)(const float* x, int64_t width, const float* factors, float multiplier,
                       Word* out) = nullptr;
  // Writes one row of a block.
  void (*write_row)(const BlockLayout& layout, const float* key, const float* key_factors, const float* value,
                    const float* value_factors, Word* block, int64_t row) = nullptr;
  void (*attend_tile)(const TileAttention& tile) = nullptr;

  // The codecs through which row pages are read have the next two.
  void (*pack_blocks)(const BlockPacking& packing) = nullptr;
  void (*index_tile)(const TileIndex& tile) = nullptr;
  // Optional. It attends without blocks, for one row block of queries and widths of whole panels.
  void (*stream_tile)(const TileAttention& tile, const StreamedRows& stored) = nullptr;
};

struct RowKernels {
  // The weight is optional.
  void (*rms_norm)(const float* x, const float* weight, float eps, int64_t width, float* out);
  void (*rope)(float* x, const float* cos, const float* sin, int64_t half);
  void (*rope_interleaved)(float* x, const float* cos, const float* sin, int64_t pairs, float direction);
  // Computes the activation of GatedMlp into `gate`.
  void (*swiglu)(float* gate, const float* up, int64_t width, float limit);
  // out [m, D] = weights [m, n] x [n, D]
  void (*mix)(const Tensor& weights, const Tensor& x, const Tensor& out, bool add);
  // out = x * factors, channel by channel. `out` may be `x`.
  void (*scale)(const float* x, const float* factors, int64_t width, float* out);
  void (*add_scaled)(float* sum, const float* x, float factor, int64_t width);
  void (*widen)(const StoredRows& rows, int64_t row, float* out);
  void (*narrow)(const float* x, int64_t width, DType dtype, std::byte* out);
  void (*fold)(const SoftmaxRow& into, const SoftmaxRow& later, int64_t width);
};

// Some tokens of one value head of the delta rule.
struct DeltaBlock {
  int64_t key_width = 0;
  int64_t value_width = 0;
  int64_t tokens = 0;
  const float* rows = nullptr;  // for each token: its key, value, beta, decay and query, ready to use
  int64_t row_stride = 0;
  float* const* outputs = nullptr;  // [tokens]
  const float* from = nullptr;      // the head's state before them, and after; these may be the same
  float* to = nullptr;
  bool streams = false;  // There is one token, and nothing reads `to` soon. It starts on a cache line.
};

struct RecurrenceKernels {
  // Computes one token's channels from its inputs, oldest first.
  void (*convolve)(std::span<const float* const> rows, const float* taps, int64_t tap_stride, int64_t width,
                   float* out);
  void (*delta_rule)(const DeltaBlock& block);
  // x *= sigmoid(gates), or silu(gates) if `times_gate`.
  void (*gate)(float* x, const float* gates, int64_t width, bool times_gate);
};

struct KernelTable {
  const MatrixCodec& codec(WeightFormat format) const {
    return *std::ranges::find(matrices, format, &MatrixCodec::format);
  }
  // The format is one that packs.
  const PageCodec& codec(CacheFormat format) const {
    return *std::ranges::find(pages, format, &PageCodec::format);
  }

  std::string_view name;
  std::string_view rounds_as;  // tables that share it give the same bits
  std::array<MatrixCodec, kWeightFormats.size()> matrices;
  // In the order of BlockType, for inputs in 8 bits and in 16.
  std::array<BlockCodec, kBlockTypes.size()> blocks8;
  std::array<BlockCodec, kBlockTypes.size()> blocks16;
  std::array<PageCodec, kPageGeometries.size()> pages;
  RowKernels rows;
  RecurrenceKernels recurrence;
  int64_t tile_columns = 0;  // of the register tile of a product with many rows
};

// An empty name chooses the fastest. Refuses one that is unknown or that this processor lacks.
const KernelTable& kernel_table(std::string_view instruction_set);

// The files of isa/ define these; only those of the build's architecture exist.
extern const KernelTable kAvx512Kernels;
extern const KernelTable kAvx512ZenKernels;
extern const KernelTable kAvx512BwKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kNeonKernels;
extern const KernelTable kBaselineKernels;
// These replace some kernels of one of those.
KernelTable avx_vnni_kernels();
KernelTable neon_dot_kernels();
KernelTable neon_i8mm_kernels();

}  // namespace farspan::cpu
