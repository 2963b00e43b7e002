#include "backends/cuda/attention/row_pages.h"

#include <gmock/gmock.h>

#include "backends/cuda/harness.h"
#include "backends/cuda/same_bytes.h"
#include "backends/row_case.h"
#include "core/dtype.h"

namespace farspan::test {
namespace {

class CudaRowPages : public CudaTest {
 protected:
  static constexpr int64_t kPages = 5;

  struct Stored {
    Tensor bytes;
    RowPages pages;
  };

  // As in the cache, the parts of a head follow one another, so some start within a word.
  Stored make_pages(const Layout& layout) {
    int64_t used = 0;
    const auto cut = [&](const Tensor& bytes) {
      used = 0;
      const auto take = [&](DType dtype, int64_t count) -> Tensor {
        const int64_t size = size_of(dtype);
        const int64_t offset = round_up(used, size);
        used = offset + count * size;
        if (!bytes) return {};
        return {bytes.address(0, 0, 0, offset),
                dtype,
                {kPages, layout.page_rows, layout.heads, count},
                {bytes.strides[0] / size, bytes.strides[1] / size, bytes.strides[2] / size, 1}};
      };
      const auto channels = [&](const Format& format) {
        if (format.width == 0) return Channels{};
        return Channels{take(format.dtype, format.width / values_per_element(format.dtype)),
                        format.groups > 0 ? take(format.scale_dtype, format.groups) : Tensor{},
                        format.scaling};
      };
      return RowPages{channels(layout.key), channels(layout.key_rope), channels(layout.value),
                      layout.value_width};
    };
    cut({});
    const Tensor bytes =
        marked(bench, {kPages, layout.page_rows, layout.heads, round_up(used, 4)}, DType::u8);
    return {bytes, cut(bytes)};
  }

  RowPages expect_same_bytes(const Layout& layout, const Sequences& sequences, const Tensor& rows,
                             const Tensor& keys, const Tensor& values = {}) {
    const Stored ours = make_pages(layout);
    const Stored theirs = make_pages(layout);
    cuda::write_rows(ours.pages, sequences, rows, keys, values, nullptr);
    reference->write_rows(theirs.pages, sequences, rows, keys, values);
    EXPECT_TRUE(same_bytes(ours.bytes, theirs.bytes));
    return theirs.pages;
  }

  void expect_same_keys(const RowPages& pages, const Sequences& sequences, const Tensor& rows) {
    const int64_t width = spec_of(pages).key_width;
    const Tensor keys = bench.filled({rows.shape[0], spec_of(pages).heads, width + 1}, 7);
    const Tensor expected = bench.copy(keys);
    cuda::read_rows(pages, sequences, rows, keys.slice(2, 0, width), nullptr);
    reference->read_rows(pages, sequences, rows, expected.slice(2, 0, width));
    // A computed NaN's bits are the machine's own.
    for (const Tensor& x : {keys, expected}) {
      std::replace_if(
          x.at<float>(), x.at<float>() + x.shape.elements(), [](float value) { return std::isnan(value); },
          NAN);
    }
    EXPECT_TRUE(same_bytes(keys, expected));
  }
};

TEST_F(CudaRowPages, EveryFormatIsWrittenAndReadAsOnTheHost) {
  constexpr auto kExact = Scaling::exact;
  const std::vector<Layout> layouts{
      {1, 3, 0, {DType::f32, 300}},
      {3, 3, 9, {DType::f16, 515}, {DType::bf16, 6}, {DType::f16, 9}},
      {1, 3, 512, {DType::e4m3, 512, 4, DType::f32}, {DType::bf16, 64}},
      {1, 3, 448, {DType::e4m3, 448, 7, DType::e8m0}, {DType::bf16, 64}},
      {3, 3, 128, {DType::e4m3, 128, 1, DType::e8m0}, {}, {DType::e4m3, 128, 1, DType::e8m0}},
      {1, 3, 0, {DType::e2m1x2, 128, 4, DType::e8m0}},
      {1, 3, 0, {DType::e4m3, 601, 1, DType::f32, kExact}, {DType::f32, 3}},
      {2, 3, 30, {DType::e4m3, 201, 67, DType::e8m0}, {}, {DType::e2m1x2, 30, 5, DType::f32, kExact}},
      {1, 3, 70, {DType::e4m3, 7}, {DType::e2m1x2, 1030}, {DType::f16, 70, 35, DType::f32}},
  };
  // The first and the last token belong to no sequence.
  const Sequences sequences{bench.integers({1, 5, 5, 11}),
                            bench.integers({4, 1, -9, -9, -9, -9, 2, 0, 3}, {3, 3})};
  const Tensor rows = bench.integers({0, 2, 3, -1, 4, 8, 1, 2, 3, 4, 5, 6});
  for (const Layout& layout : layouts) {
    SCOPED_TRACE(&layout - layouts.data());
    const int64_t width = layout.key.width + layout.key_rope.width;
    const Tensor keys = hard_to_round(bench, {12, layout.heads, width + 1}).slice(2, 1, width + 1);
    *keys.at<float>(7, 0, 5) = -NAN;
    *keys.at<float>(8, 0, width - 2) = -INFINITY;
    const Tensor values =
        layout.value.width > 0 ? hard_to_round(bench, {12, layout.heads, layout.value_width}) : Tensor{};
    expect_same_keys(expect_same_bytes(layout, sequences, rows, keys, values), sequences, rows);
  }
}

TEST_F(CudaRowPages, InARingTheLaterRowWins) {
  for (const int64_t page_rows : {1, 4, 6}) {
    SCOPED_TRACE(page_rows);
    // The first sequence goes round three pages. The second has the same rows, in other pages.
    std::vector<int32_t> table(80);
    for (int32_t entry = 0; entry < 80; ++entry) table[entry] = entry < 40 ? entry % 3 : 3 + entry % 2;
    std::vector<int32_t> rows(50);
    for (int32_t t = 0; t < 50; ++t) rows[t] = t % 7 == 6 ? -1 : t % 40;
    rows[38] = rows[37];
    std::swap(rows[20], rows[39]);
    expect_same_bytes({2, page_rows, 0, {DType::e4m3, 8, 2, DType::e8m0}},
                      {bench.integers({0, 40, 50}), bench.integers(table, {2, 40})}, bench.integers(rows),
                      bench.normal({50, 2, 8}));
  }
}

// Pairs of tokens share a slot, at all distances, and within a launch or across two.
TEST_F(CudaRowPages, TheLaterRowWinsInALongStep) {
  constexpr int32_t kTokens = 2100;
  std::vector<int32_t> rows(kTokens, -1);
  for (int32_t pair = 0; pair < 60; ++pair) {
    rows[pair] = pair;
    rows[kTokens - 1 - pair * 33] = 64 + pair;
  }
  expect_same_bytes({1, 64, 0, {DType::f32, 2}},
                    {bench.integers({0, kTokens}), bench.integers({3, 3}, {1, 2})}, bench.integers(rows),
                    bench.normal({kTokens, 1, 2}));
}

TEST_F(CudaRowPages, RefusesWhatItCannotStore) {
  const Sequences sequences{bench.integers({0, 1}), bench.integers({0}, {1, 1})};
  const auto write = [&](const RowPages& pages) {
    return [=, this] {
      cuda::write_rows(pages, sequences, bench.integers({0}), bench.normal({1, 1, 8}), {}, nullptr);
    };
  };
  using testing::HasSubstr, testing::ThrowsMessage;
  EXPECT_THAT(write(make_pages({1, 2, 0, {DType::i16, 8}}).pages),
              ThrowsMessage<std::invalid_argument>(HasSubstr("int16")));
  EXPECT_THAT(write(make_pages({1, 2, 8, {DType::f16, 8}, {}, {DType::f16, 8}}).pages),
              ThrowsMessage<std::invalid_argument>(HasSubstr("values")));
  RowPages odd = make_pages({1, 2, 0, {DType::f16, 8}}).pages;
  odd.key.codes.data = odd.key.codes.at<char>() + 1;
  EXPECT_THAT(write(odd), ThrowsMessage<std::invalid_argument>(HasSubstr("multiple of 2 bytes")));
}

}  // namespace
}  // namespace farspan::test
