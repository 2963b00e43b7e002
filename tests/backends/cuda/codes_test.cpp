#include "backends/cuda/device/number_formats.h"

#include "backends/cuda/harness.h"

namespace farspan::test {
namespace {

bool same_or_both_nan(float a, float b) { return std::isnan(a) ? std::isnan(b) : same_bits({a}, {b}); }

float half_of(uint32_t pair, int half) { return from_f16(static_cast<uint16_t>(pair >> 16 * half)); }

TEST(CudaCodes, EveryCodeReadsAsOnTheHost) {
  for (uint32_t code = 0; code < 256; ++code) {
    const uint32_t among_others = code | 0xA5C3F700;
    EXPECT_TRUE(same_or_both_nan(cuda::from_e4m3(among_others), from_e4m3(code))) << code;
    EXPECT_TRUE(same_or_both_nan(cuda::from_e2m1(among_others), from_e2m1(code))) << code;
    EXPECT_TRUE(same_or_both_nan(cuda::from_e8m0(among_others), from_e8m0(code))) << code;
    EXPECT_EQ(cuda::e4m3_nans(code << 16 | 0x7E00FE7E) != 0, std::isnan(from_e4m3(code))) << code;
  }
}

TEST(CudaCodes, PairsOfFloat16AreExact) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    const auto codes = static_cast<uint32_t>(random());
    const auto e4m3 = [&](int i) { return cuda::from_finite_e4m3(codes >> 8 * i) / cuda::kE4m3PairFactor; };
    const auto e2m1 = [&](int i) { return from_e2m1(codes >> 4 * i) / cuda::kE2m1PairFactor; };
    for (const int half : {0, 1}) {
      for (int i = 0; i < 2; ++i)
        ASSERT_EQ(half_of(cuda::e4m3_pair_apart(codes, i), half), e4m3(i + 2 * half));
      for (int i = 0; i < 4; ++i)
        ASSERT_EQ(half_of(cuda::e2m1_pair_apart(codes, i), half), e2m1(i + 4 * half));
    }
  }
}

// Every tie is a bfloat16.
TEST(CudaCodes, EveryTieAndItsNeighboursRoundAsOnTheHost) {
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low : {0, 1, 0xFFFF}) {
      const auto value = std::bit_cast<float>(high << 16 | low);
      ASSERT_EQ(cuda::to_e4m3(value), to_e4m3(value)) << value;
      ASSERT_EQ(cuda::to_e2m1(value), to_e2m1(value)) << value;
    }
  }
}

}  // namespace
}  // namespace farspan::test
