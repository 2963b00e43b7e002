#pragma once

// Included inside an instruction set's namespace: see isa/prelude.h.

// clang-format off
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/kernels/arithmetic.h"
#include "backends/cpu/kernels/prefetching.h"
#include "backends/cpu/kernels/by_lane.h"
#include "backends/cpu/kernels/tile.h"
#include "backends/cpu/kernels/crossing.h"
#include "backends/cpu/kernels/scaled_row.h"
#include "backends/cpu/kernels/rotating.h"
#include "backends/cpu/kernels/packing.h"
#include "backends/cpu/kernels/widening.h"
#include "backends/cpu/kernels/gathering.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/transposing.h"
#include "backends/cpu/kernels/nibbles.h"
#include "backends/cpu/kernels/coded.h"
#include "backends/cpu/kernels/block_dots.h"
#include "backends/cpu/kernels/block_inputs.h"
#include "backends/cpu/kernels/block_tile.h"
#include "backends/cpu/kernels/block_walks.h"
#include "backends/cpu/kernels/block_linear.h"
#include "backends/cpu/kernels/row_block.h"
#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/lane_values.h"
#include "backends/cpu/kernels/head_walker.h"
#include "backends/cpu/kernels/streaming.h"
#include "backends/cpu/kernels/indexer.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/recurrence.h"
#include "backends/cpu/codecs/float32.h"
#include "backends/cpu/codecs/int16.h"
#include "backends/cpu/codecs/int12.h"
#include "backends/cpu/codecs/int8.h"
#include "backends/cpu/codecs/fp8.h"
#include "backends/cpu/codecs/fp4.h"
#include "backends/cpu/codecs/blocks.h"
// clang-format on

// The arrays' sizes are deduced, so a format without a codec does not compile.
// Many rows multiply weights and pages of fewer than 16 bits as E, once those are expanded.
template <class E = Fixed16>
constexpr KernelTable make_table(std::string_view name, std::string_view rounds_as = {}) {
  return {name,
          rounds_as.empty() ? name : rounds_as,
          std::array{kFloat32Matrices, kInt16Matrices<>, kInt12Matrices<E>, kInt8Matrices<>, kFp8Matrices<>,
                     kFp4Matrices<>},
          kBlockCodecs<ForBytes<>>,
          kBlockCodecs<ForShorts>,
          std::array{kFloat32Pages, kInt16Pages<>, kInt12Pages<E>, kInt8Pages<>},
          {rms_norm, rope, rope_interleaved, swiglu, mix, scale_channels, add_scaled, widen_row, narrow_row,
           fold},
          {convolve, delta_rule, gate},
          kTileColumns};
}

// A table that gives the same bits as `elder`, and has its kernels until they are replaced. Only the codecs
// that a file names are compiled.
struct DerivedTable {
  KernelTable table;

  DerivedTable(const KernelTable& elder, std::string_view name) : table(elder) { table.name = name; }

  template <class... Codecs>
  void replace(const Codecs&... codecs) {
    (replace_one(codecs), ...);
  }

 private:
  void replace_one(const MatrixCodec& codec) {
    *std::ranges::find(table.matrices, codec.format, &MatrixCodec::format) = codec;
  }
  void replace_one(const PageCodec& codec) {
    *std::ranges::find(table.pages, codec.format, &PageCodec::format) = codec;
  }
};
