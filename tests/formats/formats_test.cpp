#include <gmock/gmock.h>

#include "backends/cpu/cpu_backend.h"
#include "backends/reference/reference_backend.h"
#include "cache/layout.h"
#include "formats/cache_format.h"
#include "formats/weight_format.h"

namespace farspan::test {
namespace {

TEST(FormatTables, HaveTheirRowsInTheOrderOfTheEnums) {
  for (const WeightFormatInfo& row : kWeightFormats) EXPECT_EQ(&format_info(row.format), &row) << row.name;
  for (const CacheFormatInfo& row : kCacheFormats) EXPECT_EQ(&format_info(row.format), &row) << row.name;
}

TEST(FormatTables, GiveTheBytesThatTheCpuHolds) {
  constexpr int64_t kOutputs = 128;
  constexpr int64_t kInputs = 512;
  const std::vector<float> ones(kOutputs * kInputs, 1);
  const Weight weight = Tensor::dense(ones.data(), DType::f32, {kOutputs, kInputs});
  const auto backend = make_cpu_backend({});
  for (const WeightFormatInfo& row : kWeightFormats) {
    if (row.codes) continue;
    EXPECT_EQ(backend->prepare({.parts = {weight}, .format = row.format})->bytes,
              code_bytes(row.format, kOutputs * kInputs) + scale_bytes(row.format, kOutputs * kInputs))
        << row.name;
  }
}

TEST(MatrixFormats, CodesStayCodesUnlessNothingMayBeRounded) {
  const std::array<std::byte, 4> bytes{};
  const auto format_of = [&](DType dtype, WeightFormat of_floats) {
    const Weight weight = Tensor::dense(bytes.data(), dtype, {1, 1});
    return format_for({&weight, 1}, of_floats);
  };
  EXPECT_EQ(format_of(DType::bf16, WeightFormat::bits12), WeightFormat::bits12);
  EXPECT_EQ(format_of(DType::e4m3, WeightFormat::int8), WeightFormat::fp8);
  EXPECT_EQ(format_of(DType::e2m1x2, WeightFormat::bits16), WeightFormat::fp4);
  EXPECT_EQ(format_of(DType::e4m3, WeightFormat::float32), WeightFormat::float32);
}

TEST(TrackFormats, NoTrackChangesTheFormatOfAnother) {
  const std::vector<TrackSpec> specs{
      {.heads = 2, .key_width = 64, .value_width = 64},
      {.heads = 2, .key_width = 64, .value_width = 64, .window = Window::of_last(8)},
      {.key_width = 64, .value_width = 64, .value_in_key = true, .window = Window::of_last(8)},
      {.key_width = 64, .window = Window::of_groups(4, true)}};
  const std::vector<CacheFormat> formats = track_formats(specs, CacheFormat::bits12);
  EXPECT_THAT(formats, testing::ElementsAre(CacheFormat::bits12, CacheFormat::bits12, CacheFormat::bits16,
                                            CacheFormat::float32));

  // Only the packed window's pages grow to a whole block, so it has a pool of its own.
  const CacheLayout layout(cpu_page_rules(), specs, formats, 32);
  EXPECT_TRUE(layout.tracks[1].packed);
  EXPECT_EQ(layout.tracks[1].page_rows, kPackedBlockRows);
  EXPECT_EQ(layout.tracks[1].page_bytes * 2, layout.tracks[0].page_bytes);
  EXPECT_FALSE(layout.tracks[2].packed);
  EXPECT_EQ(layout.tracks[2].page_rows, 4);
  EXPECT_NE(layout.tracks[1].pool, layout.tracks[2].pool);
}

// These sizes enter the disk key.
TEST(TrackFormats, PagesKeepTheirSizes) {
  const TrackSpec spec{.heads = 3, .key_width = 72, .value_width = 40};
  const auto lines_of_a_block = [&](CacheFormat format) {
    return cpu_page_rules().packed_bytes(spec, format, 32) / (3 * 2 * 64);
  };
  EXPECT_EQ(lines_of_a_block(CacheFormat::float32), 2 + 72 + 3 * 16);
  EXPECT_EQ(lines_of_a_block(CacheFormat::bits16), 2 + 36 + 3 * 8);
  EXPECT_EQ(lines_of_a_block(CacheFormat::bits12), 2 + 27 + 3 * 6);
  EXPECT_EQ(lines_of_a_block(CacheFormat::int8), 2 + 32 + 3 * 4);
  EXPECT_EQ(reference_page_rules().packed_bytes(spec, CacheFormat::bits16, 32), 32 * 3 * (72 + 40) * 4);
}

}  // namespace
}  // namespace farspan::test
