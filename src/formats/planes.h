#pragma once

// The layouts of 4-bit weights in safetensors files, and how they are gathered into blocks.

#include <cstdint>
#include <vector>

#include "formats/weight.h"

namespace farspan {

// Where eight codes or zero points share an i32.
enum class Int4Layout : uint8_t {
  awq,   // codes [in, out / 8], scales [groups, out], zeros [groups, out / 8]; even outputs first
  gptq,  // codes [in / 8, out], scales and zeros as AWQ's; all in order
  compressed_tensors,  // codes [out, in / 8], scales [out, groups], zeros [out / 8, groups]
};

// A weight is scale * (code - zero). The tensors are dense, and sizes that are divided round up.
struct Int4Planes {
  Int4Layout layout = Int4Layout::gptq;
  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t group = 0;  // the inputs that share a scale: a multiple of 16, or at least all
  Tensor codes{};
  Tensor scales{};      // a float format
  Tensor zeros{};       // if absent, every zero point is 8
  int zero_offset = 0;  // is added to each of `zeros`, modulo 16
  // Where each input comes when they are sorted by their groups. It is empty if they are in order.
  std::vector<int32_t> column_order{};
};

BlockType int4_block_type(int64_t inputs, int64_t group, DType scales);

// The weight owns its column_order. Scales in float32 are rounded to 19 significant bits.
Weight int4_weight(Int4Planes planes);

// Pairs of E2M1 [out, in / 2] with the even input low, and E4M3 scales [out, in / 16]. Both are dense. No
// scale is negative or a NaN, since the blocks can hold neither.
Weight nvfp4_weight(const Tensor& codes, const Tensor& scales, float factor);

}  // namespace farspan
