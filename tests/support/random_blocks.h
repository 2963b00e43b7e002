#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "formats/block_type.h"
#include "formats/numbers.h"

namespace farspan::test {

// Sets the floats in a block of random bytes. Its weights become proportional to `unit`, and a type with
// minima gets `offset` times those that would centre them.
inline void set_block_scale(BlockType type, std::byte* block, float unit, float offset) {
  const BlockInfo& info = block_info(type);
  const auto put = [&](int64_t at, float value) { narrow(&value, 1, DType::f16, block + at); };
  const auto put_with_min = [&](int64_t at, float middle) {
    put(at, unit);
    put(at + 2, unit * middle * offset);
  };
  switch (type) {
    case BlockType::q4_1:
      return put_with_min(0, -7.5);
    case BlockType::q5_1:
      return put_with_min(0, -15.5);
    case BlockType::q2_k:
      return put_with_min(80, 1.5);
    case BlockType::q4_k:
      return put_with_min(0, 7.5);
    case BlockType::q5_k:
      return put_with_min(0, 15.5);
    case BlockType::q3_k:
    case BlockType::q6_k:
    case BlockType::tq1_0:
    case BlockType::tq2_0:
      return put(info.bytes - 2, unit);
    case BlockType::mxfp4:
      return narrow(std::array{std::fabs(unit) * 1.41F}.data(), 1, DType::e8m0, block);
    case BlockType::nvfp4:
      for (int i = 0; i < 4; ++i)
        block[i] = std::byte{to_e4m3(std::fabs(unit) * (0.5F + static_cast<float>(block[4 + 8 * i]) / 256))};
      return;
    case BlockType::iq1_m:
      for (int i = 0; i < 4; ++i) {
        std::byte& top = block[49 + 2 * i];
        top = (top & std::byte{15}) | static_cast<std::byte>(to_f16(unit) >> 4 * i << 4);
      }
      return;
    default:
      if (info.ggml_id) return put(0, unit);
      // The scale's lowest bits are a zero from 0 to 16.
      const int64_t size = info.bytes - info.columns / 2;
      const uint32_t bits = (std::bit_cast<uint32_t>(unit) >> 8 * (4 - size) & ~31U) |
                            static_cast<uint32_t>(block[0] ^ block[1]) % 17;
      std::memcpy(block + info.columns / 2, &bits, size);
  }
}

// Returns a matrix of whole blocks with random codes. Its scales are finite, and of either sign where the
// type has one. Its weights are about 0.05 in size.
inline std::vector<std::byte> random_blocks(BlockType type, int64_t outputs, int64_t inputs,
                                            std::mt19937& random) {
  const BlockInfo& info = block_info(type);
  std::vector<std::byte> bytes(outputs * block_bytes(type, inputs));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  const auto around_one = [&] { return 0.5F + static_cast<float>(random() >> 8) * 0x1p-24F; };
  DecodedSlice slice;
  for (size_t at = 0; at < bytes.size(); at += info.bytes) {
    const float offset = around_one();
    set_block_scale(type, &bytes[at], 1, offset);
    decode_blocks(type, &bytes[at], info.columns, slice);
    float squares = 1;
    for (int64_t i = 0; i < info.columns; ++i) {
      const float weight = slice.scales[i / 16] * static_cast<float>(slice.codes[i]) - slice.mins[i / 16];
      squares += weight * weight;
    }
    const float unit = 0.05F * around_one() / std::sqrt(squares / static_cast<float>(info.columns));
    set_block_scale(type, &bytes[at], random() % 2 == 0 ? unit : -unit, offset);
  }
  return bytes;
}

}  // namespace farspan::test
