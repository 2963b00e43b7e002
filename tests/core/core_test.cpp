#include <gtest/gtest.h>

#include <cmath>
#include <stdexcept>

#include "farspan/tensor.h"
#include "formats/numbers.h"
#include "platform/memory.h"

namespace farspan {
namespace {

TEST(Numbers, EveryHalfSurvivesARoundTrip) {
  for (uint32_t code = 0; code <= 0xFFFF; ++code) {
    const auto bits = static_cast<uint16_t>(code);
    ASSERT_EQ(to_f16(from_f16(bits)), std::isnan(from_f16(bits)) ? 0x7E00 : bits);
    ASSERT_EQ(to_bf16(from_bf16(bits)), std::isnan(from_bf16(bits)) ? 0x7FC0 : bits);
  }
}

TEST(Numbers, RoundsToNearestWithTiesToEven) {
  EXPECT_EQ(from_bf16(to_bf16(257)), 256);
  EXPECT_EQ(from_bf16(to_bf16(259)), 260);
  EXPECT_EQ(from_f16(to_f16(2049)), 2048);
  EXPECT_EQ(from_f16(to_f16(2051)), 2052);
  EXPECT_EQ(from_f16(to_f16(65519)), 65504);
  EXPECT_EQ(from_f16(to_f16(-65520)), -INFINITY);
  EXPECT_EQ(from_f16(to_f16(0x1.8p-24F)), 0x1p-23F);
}

TEST(Tensor, ViewsShareTheMemory) {
  float values[24] = {};
  const Tensor whole = Tensor::dense(values, DType::f32, {2, 12});
  const Tensor heads = whole.slice(1, 4, 12).split_last(4);
  EXPECT_EQ(heads.shape, (Shape{2, 2, 4}));
  EXPECT_EQ(heads.at<float>(1, 1, 2), values + 22);
  EXPECT_EQ(heads[1].join_last().at<float>(6), values + 22);
  EXPECT_FALSE(heads.is_dense());
  EXPECT_TRUE(heads[1].is_dense());
}

TEST(Tensor, RefusesAViewThatDoesNotFit) {
  float values[24] = {};
  const Tensor whole = Tensor::dense(values, DType::f32, {2, 3, 4});
  EXPECT_THROW(whole.slice(1, 2, 4), std::invalid_argument);
  EXPECT_THROW(whole.split_last(3), std::invalid_argument);
  EXPECT_THROW(whole.slice(2, 0, 2).join_last(), std::invalid_argument);
}

TEST(Arena, AScopeGivesItsMemoryBack) {
  Arena arena;
  const std::byte* kept = arena.bytes(10);
  const std::byte* first = nullptr;
  {
    const Arena::Scope scope(arena);
    first = arena.bytes(100);
    arena.bytes(int64_t{300} << 20);
  }
  EXPECT_GE(first - kept, 10);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(first) % 64, 0);
  EXPECT_EQ(arena.bytes(100), first);
}

}  // namespace
}  // namespace farspan
