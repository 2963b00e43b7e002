#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <span>

#include "formats/block_type.h"
#include "support/random_blocks.h"

namespace farspan::test {
namespace {

// Each call gets an allocation of its own, so that a sanitizer sees a read beyond the blocks.
std::vector<float> decoded(BlockType type, std::span<const std::byte> blocks, int64_t columns_a_call) {
  std::vector<float> values;
  const int64_t step = block_bytes(type, columns_a_call);
  for (auto at = blocks.begin(); at != blocks.end(); at += step) {
    DecodedSlice slice;
    std::memset(&slice, 0xFF, sizeof slice);
    decode_blocks(type, std::vector(at, at + step).data(), columns_a_call, slice);
    for (int64_t i = 0; i < columns_a_call; ++i) {
      if (i % 16 == 0 && std::isnormal(slice.scales[i / 16])) {
        EXPECT_EQ(std::bit_cast<uint32_t>(slice.scales[i / 16]) & 3, 0U);
      }
      values.push_back(slice.scales[i / 16] * static_cast<float>(slice.codes[i]) - slice.mins[i / 16]);
    }
  }
  return values;
}

// Both zeros count as one value, and so does all that is not finite.
uint64_t checksum(const std::vector<float>& values) {
  uint64_t sum = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = std::bit_cast<uint32_t>(std::isfinite(values[i]) ? values[i] + 0.0F : INFINITY);
    sum += (bits ^ bits >> 16) * (2 * i + 1) * 0x9E3779B97F4A7C15;
  }
  return sum;
}

TEST(BlockTypes, HaveTheirRowsInTheOrderOfTheEnum) {
  for (const BlockInfo& row : kBlockTypes) EXPECT_EQ(&block_info(row.type), &row) << row.name;
}

// The checksums are of what ggml's dequantize_row functions make of the same bytes. There are enough of those
// to use each entry of each code book.
TEST(DecodeBlocks, GivesTheBitsOfGgmlForRandomBytes) {
  const std::map<BlockType, uint64_t> of_ggml{
      {BlockType::q4_0, 0xAA00ABCE0235FBD1},    {BlockType::q4_1, 0xE59D5947817D51A9},
      {BlockType::q5_0, 0x6FF312730AC5E5DB},    {BlockType::q5_1, 0x2515224556E15FEB},
      {BlockType::q8_0, 0xBB8188C89E6E2CFA},    {BlockType::q2_k, 0x54F75C5EFE7E255D},
      {BlockType::q3_k, 0x21C0935C30A28698},    {BlockType::q4_k, 0xA64DB39DB0D77AAE},
      {BlockType::q5_k, 0x21EFF84E5D75A0AF},    {BlockType::q6_k, 0xB942EC4B5DB6B641},
      {BlockType::iq4_nl, 0x5D86BE1C753F3B02},  {BlockType::iq4_xs, 0x5EB2E8EBBD4B441D},
      {BlockType::mxfp4, 0x4BB7A0CA35E060E0},   {BlockType::nvfp4, 0x1DC2085D98B8F5BC},
      {BlockType::iq1_s, 0x03FAC4F7A2F5A273},   {BlockType::iq1_m, 0xEC9260FD888D113E},
      {BlockType::iq2_xxs, 0xF45CC472707C9BE1}, {BlockType::iq2_xs, 0xE15FFCB65D4342C0},
      {BlockType::iq2_s, 0x0D19EB5E4F19BCDF},   {BlockType::iq3_xxs, 0x4D635DD0591DBACF},
      {BlockType::iq3_s, 0x9378A61877BE7542},   {BlockType::tq1_0, 0xDFF53EC8713DB27C},
      {BlockType::tq2_0, 0x0FE34903F0AD9EDE},   {BlockType::q1_0, 0x1ED438161008C000},
      {BlockType::q2_0, 0x51D50D831686BEA2},
  };
  for (const BlockInfo& row : kBlockTypes) {
    if (!row.ggml_id) continue;
    std::mt19937 random(1);
    std::vector<std::byte> bytes(1024 * block_bytes(row.type, kSliceColumns));
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    for (const int64_t columns : {row.columns, kSliceColumns})
      EXPECT_EQ(checksum(decoded(row.type, bytes, columns)), of_ggml.at(row.type)) << row.name;
  }
}

TEST(DecodeBlocks, ReadsInt4AsItsTableSays) {
  std::mt19937 random(1);
  for (const BlockInfo& row : kBlockTypes) {
    if (row.ggml_id) continue;
    const int64_t run = std::min<int64_t>(16, row.columns / 2);
    const int64_t tail = row.bytes - row.columns / 2;
    std::vector<std::byte> bytes(17 * row.bytes);
    std::vector<float> expected;
    for (int zero = 0; zero <= 16; ++zero) {
      std::byte* block = &bytes[zero * row.bytes];
      const float scale = from_f16(static_cast<uint16_t>(random() & 0xBFFF));
      for (int64_t i = 0; i < row.columns; ++i) {
        const int code = static_cast<int>(random() % 16);
        block[i / (2 * run) * run + i % run] |= static_cast<std::byte>(code << (i / run % 2 * 4));
        expected.push_back(scale * static_cast<float>(code - zero));
      }
      const uint32_t bits = std::bit_cast<uint32_t>(scale) >> 8 * (4 - tail) | zero;
      std::memcpy(block + row.columns / 2, &bits, tail);
    }
    EXPECT_EQ(decoded(row.type, bytes, row.columns), expected) << row.columns;
  }
}

TEST(RandomBlocks, HaveTheSizeOfTrainedWeights) {
  std::mt19937 random(1);
  for (const BlockInfo& row : kBlockTypes) {
    const std::vector<float> values = decoded(row.type, random_blocks(row.type, 16, 512, random), 256);
    float squares = 0;
    for (const float value : values) squares += value * value;
    EXPECT_NEAR(std::sqrt(squares / static_cast<float>(values.size())), 0.05, 0.01) << row.name;
  }
}

}  // namespace
}  // namespace farspan::test
