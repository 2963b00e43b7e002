#pragma once

// The formats of weights whose scales lie among their codes. A row of a matrix is whole blocks, at any
// alignment.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace farspan {

// clang-format off
enum class BlockType : uint8_t {
  q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4, nvfp4,
  iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, tq1_0, tq2_0, q1_0, q2_0,
  int4_16, int4_32, int4_64, int4_128,
};
// clang-format on

struct BlockInfo {
  BlockType type;
  std::string_view name;
  int64_t columns;  // a power of two, up to kSliceColumns
  int64_t bytes;
  std::optional<uint32_t> ggml_id{};  // unset for a type that no GGUF file has
  // Whether its own error is so small that activations in 8 bits would outweigh it.
  bool is_fine = false;
};

// The rows are in the order of the enum.
inline constexpr auto kBlockTypes = std::to_array<BlockInfo>({
    {BlockType::q4_0, "Q4_0", 32, 18, 2},
    {BlockType::q4_1, "Q4_1", 32, 20, 3},
    {BlockType::q5_0, "Q5_0", 32, 22, 6},
    {BlockType::q5_1, "Q5_1", 32, 24, 7},
    {BlockType::q8_0, "Q8_0", 32, 34, 8, true},
    {BlockType::q2_k, "Q2_K", 256, 84, 10},
    {BlockType::q3_k, "Q3_K", 256, 110, 11},
    {BlockType::q4_k, "Q4_K", 256, 144, 12},
    {BlockType::q5_k, "Q5_K", 256, 176, 13},
    {BlockType::q6_k, "Q6_K", 256, 210, 14},
    {BlockType::iq4_nl, "IQ4_NL", 32, 18, 20},
    {BlockType::iq4_xs, "IQ4_XS", 256, 136, 23},
    {BlockType::mxfp4, "MXFP4", 32, 17, 39},
    {BlockType::nvfp4, "NVFP4", 64, 36, 40},
    {BlockType::iq1_s, "IQ1_S", 256, 50, 19},
    {BlockType::iq1_m, "IQ1_M", 256, 56, 29},
    {BlockType::iq2_xxs, "IQ2_XXS", 256, 66, 16},
    {BlockType::iq2_xs, "IQ2_XS", 256, 74, 17},
    {BlockType::iq2_s, "IQ2_S", 256, 82, 22},
    {BlockType::iq3_xxs, "IQ3_XXS", 256, 98, 18},
    {BlockType::iq3_s, "IQ3_S", 256, 110, 21},
    {BlockType::tq1_0, "TQ1_0", 256, 54, 34},
    {BlockType::tq2_0, "TQ2_0", 256, 66, 35},
    {BlockType::q1_0, "Q1_0", 128, 18, 41},
    {BlockType::q2_0, "Q2_0", 64, 18, 42},
    // AWQ, GPTQ and compressed-tensors are gathered into these. A weight is scale * (code - zero). The codes
    // come first: each 16 bytes hold 16 codes in their low halves and the next 16 in their high ones. Then
    // come the top three bytes of a float32 scale, whose lowest five bits hold the zero instead. That is
    // exact for scales of float16 and bfloat16. int4_16 has 8 bytes of codes, and all four of its scale.
    {BlockType::int4_16, "INT4", 16, 12},
    {BlockType::int4_32, "INT4", 32, 19},
    {BlockType::int4_64, "INT4", 64, 35},
    {BlockType::int4_128, "INT4", 128, 67},
});

constexpr const BlockInfo& block_info(BlockType type) { return kBlockTypes[static_cast<size_t>(type)]; }

// The bytes of so many columns, which are whole blocks.
constexpr int64_t block_bytes(BlockType type, int64_t columns) {
  return columns / block_info(type).columns * block_info(type).bytes;
}

// The values of the codes of IQ4_NL and IQ4_XS, and twice those of MXFP4 and NVFP4.
inline constexpr std::array<int8_t, 16> kIq4Values{-127, -104, -83, -65, -49, -35, -22, -10,
                                                   1,    13,   25,  38,  53,  69,  89,  113};
inline constexpr std::array<int8_t, 16> kDoubledE2m1Values{0, 1,  2,  3,  4,  6,  8,  12,
                                                           0, -1, -2, -3, -4, -6, -8, -12};

// A slice is so many columns of a row: whole blocks of any type.
constexpr int64_t kSliceColumns = 256;

// Every type decodes to this without rounding. Weight i is scales[i / 16] * codes[i] - mins[i / 16]. A scale
// has at most 22 significant bits.
struct DecodedSlice {
  static constexpr int64_t kGroupColumns = 16;

  int8_t codes[kSliceColumns];
  float scales[kSliceColumns / kGroupColumns];
  float mins[kSliceColumns / kGroupColumns];
};

// Decodes the first `columns` of `out`, which are whole blocks. It reads no byte beyond those. This is the
// definition of each type.
void decode_blocks(BlockType type, const std::byte* blocks, int64_t columns, DecodedSlice& out);

}  // namespace farspan
