#pragma once

// Included inside an instruction set's namespace: see isa/prelude.h.

// clang-format off
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/kernels/arithmetic.h"
#include "backends/cpu/kernels/prefetching.h"
#include "backends/cpu/kernels/tile.h"
#include "backends/cpu/kernels/crossing.h"
#include "backends/cpu/kernels/scaled_row.h"
#include "backends/cpu/kernels/rotating.h"
#include "backends/cpu/kernels/packing.h"
#include "backends/cpu/kernels/formats.h"
#include "backends/cpu/kernels/gathering.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/coded.h"
#include "backends/cpu/kernels/row_block.h"
#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/streaming.h"
#include "backends/cpu/kernels/indexer.h"
#include "backends/cpu/kernels/rows.h"
// clang-format on

template <class A>
constexpr ProductKernels product_kernels() {
  return {A::kBits,        round_left<A>,     round_row<A>,   pack_strip<A>, multiply_panel<A>,
          write_row<A, A>, attend_tile<A, A>, pack_blocks<A>, index_tile<A>};
}

// Many rows multiply weights and pages of fewer than 16 bits as E, once those are expanded.
template <class E = Fixed16>
constexpr KernelTable make_table(std::string_view name, std::string_view rounds_as = {}) {
  return {name,
          rounds_as.empty() ? name : rounds_as,
          {product_kernels<Float32>(),
           product_kernels<Fixed16>(),
           {12, round_left<E>, round_row<E, 12>, pack_strip<Fixed12>, multiply_panel<Fixed12, E>,
            write_row<Fixed12, Fixed12>, attend_tile<Fixed12, Fixed12, E>, nullptr, nullptr},
           {8, round_left_to_bytes, round_row_to_bytes, pack_strip<Fixed8>, multiply_panel<Fixed8>,
            write_row<Fixed8, ByteValues>, attend_tile<Fixed8, ByteValues, E>, nullptr, nullptr}},
          stream_tile,
          {round_row<E4m3Weights, 16, kE4m3Tile>, pack_coded, multiply_coded},
          {rms_norm, rope, rope_interleaved, swiglu, mix, scale_channels, add_scaled, widen_row, narrow_row,
           fold}};
}
