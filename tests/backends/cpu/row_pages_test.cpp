#include <numeric>

#include "backends/row_case.h"

#include "core/dtype.h"

namespace farspan::test {
namespace {

FARSPAN_KERNEL_SUITE(StoredRows);

const std::vector<Layout> kLayouts{
    {2, 4, 32, {DType::bf16, 64}, {}, {DType::bf16, 32}},
    {2, 7, 5, {DType::f16, 40}, {}, {DType::f32, 5}},
    {1, 32, 32, {DType::f16, 64}},
    {1, 128, 64, {DType::bf16, 64}, {DType::bf16, 16}},
    {1, 1, 80, {DType::e4m3, 64, 2, DType::e8m0}, {DType::bf16, 16}},
    {2, 3, 24, {DType::e4m3, 24, 1, DType::f32, Scaling::exact}, {}, {DType::e4m3, 24, 2}},
    {1, 16, 64, {DType::i16, 64, 2, DType::f32, Scaling::exact}},
    {1, 16, 64, {DType::e2m1x2, 64, 2, DType::e8m0}},
    {5, 7, 128, {DType::bf16, 64}, {}, {DType::bf16, 128}},
    {2, 16, 64, {DType::f16, 128}, {}, {DType::f16, 64}},
};

TEST_P(StoredRows, ReadBackAsTheFormatsDefine) {
  for (const Layout& layout : kLayouts) {
    Cache cache(bench, layout, 20);
    *cache.keys.at<float>(3, 0, 1) = NAN;
    cache.write();
    const Tensor rows = cache.all_rows();
    *rows.at<int32_t>(19) = -1;
    const auto read = [&](Backend& backend) {
      const Tensor out = bench.filled(cache.keys.shape, 1);
      backend.read_rows(cache.pages, cache.sequences(20), rows, out);
      EXPECT_TRUE(std::isnan(*out.at<float>(3, 0, 1)));
      EXPECT_EQ(*out.at<float>(19, 0, 1), 0);
      return values_of(out.slice(0, 4, 19));
    };
    const DType dtype = layout.key.dtype;
    const double rounding = dtype == DType::e2m1x2 ? 0.15
                            : dtype == DType::e4m3 ? 0.03
                            : dtype == DType::bf16 ? 2e-3
                                                   : 3e-4;
    EXPECT_TRUE(same_bits(read(*tuned), read(*reference))) << name_of(dtype);
    EXPECT_LT(relative_error(read(*tuned), values_of(cache.keys.slice(0, 4, 19))), rounding)
        << name_of(dtype);
  }
}

TEST_P(StoredRows, ConvertRoundsAsTheFormatsDefine) {
  const Tensor x = bench.normal({2, 3, 600}, 100);
  std::ranges::copy(Values{INFINITY, -0.0F, 257, 259, 2049, 65520, 1e-7F}, x.at<float>());
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const auto round_trip = [&](Backend& backend) {
      const Tensor narrowed = bench.arena().tensor(x.shape, dtype);
      const Tensor out = bench.filled(x.shape, 0);
      backend.convert(x, narrowed);
      backend.convert(narrowed, out);
      return values_of(out);
    };
    EXPECT_TRUE(same_bits(round_trip(*tuned), round_trip(*reference)));
  }
}

TEST_P(StoredRows, RangesAndListsMatchTheReference) {
  for (const Layout& layout : kLayouts) {
    Cache cache(bench, layout, 301);
    const Tensor queries = bench.normal({3, std::max<int64_t>(4, 2 * layout.heads), cache.keys.shape[2]});
    std::vector<int32_t> indices(3 * 133);
    for (int32_t& index : indices) index = std::max(-1, static_cast<int32_t>(bench.random()() % 350) - 49);
    for (const Source& source : {cache.ranges({0, 1, 3, 299, 250, 301}), cache.lists(indices, 3)}) {
      EXPECT_LT(relative_error(attend(*tuned, queries, source), attend(*reference, queries, source)),
                tolerance())
          << name_of(layout.key.dtype) << " " << layout.page_rows;
    }
  }
}

TEST_P(StoredRows, UnusedIndicesChangeNoBit) {
  const Cache cache(bench, kLayouts[3], 10);
  const Tensor queries = bench.normal({1, 4, 80});
  std::vector<int32_t> indices(300, -1);
  EXPECT_EQ(attend(*tuned, queries, cache.lists(indices)), Values(4 * 64, 0));
  indices[64] = 3;
  indices[290] = 7;
  EXPECT_TRUE(
      same_bits(attend(*tuned, queries, cache.lists(indices)), attend(*tuned, queries, cache.lists({3, 7}))));
}

TEST_P(StoredRows, BalancingUndoesAnOutlierChannel) {
  Cache cache(bench, {1, 8, 8, {DType::f32, 40}, {}, {DType::f32, 8}}, 50);
  const Tensor queries = bench.normal({1, 1, 40});
  const Values plain = attend(*tuned, queries, cache.ranges({0, 50}));
  cache.pages.key_balance = bench.filled({1, 40}, 1);
  *cache.pages.key_balance.at<float>(0, 9) = 256;
  *queries.at<float>(0, 0, 9) /= 256;
  for (int64_t row = 0; row < 50; ++row) *cache.keys.at<float>(row, 0, 9) *= 256;
  cache.write_with(*tuned);
  EXPECT_TRUE(same_bits(attend(*tuned, queries, cache.ranges({0, 50})), plain));
}

TEST_P(StoredRows, SameBitsInPrefillAndDecodeOnAnyThreads) {
  for (const auto& [layout, heads] :
       {std::pair{kLayouts[0], 4}, {kLayouts[4], 40}, {kLayouts[8], 10}, {kLayouts[9], 16}}) {
    const Cache cache(bench, layout, 1100);
    const Tensor queries = bench.normal({10, heads, cache.keys.shape[2]});
    std::vector<int32_t> bounds;
    for (int32_t end = 1091; end <= 1100; ++end) bounds.insert(bounds.end(), {end - 899, end});
    const Values whole = attend(*with_threads(1), queries, cache.ranges(bounds));
    const Values last = attend(*with_threads(6), queries.slice(0, 9, 10), cache.ranges({201, 1100}));
    EXPECT_TRUE(same_bits(last, {whole.end() - std::ssize(last), whole.end()}));
  }
}

TEST_P(StoredRows, DecodeHasPrefillsBitsForAnyHeadsAndRange) {
  for (const auto& [kv_heads, group, value_width] :
       {std::tuple{1, 1, 64}, {3, 7, 192}, {9, 8, 64}, {8, 8, 512}, {1, 2, 576}}) {
    const Cache cache(bench, {kv_heads, 16, value_width, {DType::bf16, 64}, {}, {DType::bf16, value_width}},
                      300);
    const Tensor queries = bench.normal({9, kv_heads * group, 64});
    const std::vector<int32_t> bounds{0,  1,   0,   16,  15,  17, 3,   40,  17,
                                      64, 250, 260, 255, 257, 0,  300, 299, 300};
    const Values whole = attend(*tuned, queries, cache.ranges(bounds));
    const auto row = std::ssize(whole) / 9;
    for (int64_t token = 0; token < 9; ++token) {
      const Values one = attend(*tuned, queries.slice(0, token, token + 1),
                                cache.ranges({bounds[2 * token], bounds[2 * token + 1]}));
      EXPECT_TRUE(same_bits(one, {whole.begin() + token * row, whole.begin() + (token + 1) * row}))
          << kv_heads << " " << token;
    }
  }
}

TEST_P(StoredRows, ThreadsThatShareOneQuerysRowsGiveTheBitsOfOne) {
  const Cache cache(bench, kLayouts[4], 1300);
  const Tensor queries = bench.normal({1, 40, cache.keys.shape[2]});
  std::vector<int32_t> indices(600);
  for (int32_t& index : indices) index = std::max(-1, static_cast<int32_t>(bench.random()() % 1400) - 100);
  for (const Source& source : {cache.ranges({250, 263}), cache.ranges({37, 1300}), cache.lists(indices)}) {
    const Values alone = attend(*with_threads(1), queries, source);
    for (const int threads : {2, 5})
      EXPECT_TRUE(same_bits(attend(*with_threads(threads), queries, source), alone)) << threads;
  }
}

struct Selected {
  std::vector<int32_t> rows;
  Values scores;
};

Selected select_top_k(Backend& backend, const Tensor& queries, const Tensor& weights,
                      const std::vector<Source>& sources, int64_t k) {
  const Shape shape{queries.shape[0], k};
  Selected out{std::vector<int32_t>(shape.elements()), Values(shape.elements())};
  const TopK topk{Tensor::dense(out.scores.data(), DType::f32, shape),
                  Tensor::dense(out.rows.data(), DType::i32, shape)};
  backend.clear(topk);
  for (const Source& source : sources) backend.select_top_k(queries, weights, source, topk);
  return out;
}

TEST_P(StoredRows, IndexScoresMatchTheReference) {
  const Cache cache(bench, {1, 32, 0, {DType::e4m3, 32, 1}}, 300);
  const Tensor queries = bench.normal({3, 7, 32});
  const Tensor weights = bench.normal({3, 7});
  const Source source = cache.ranges({0, 0, 0, 5, 0, 300});
  const Selected all = select_top_k(*tuned, queries, weights, {source}, 300);
  const Selected expected = select_top_k(*reference, queries, weights, {source}, 300);
  EXPECT_EQ(all.rows, expected.rows);
  EXPECT_LT(relative_error(all.scores, expected.scores), tolerance());
}

TEST_P(StoredRows, TheBestRowsAreExactHoweverTheKeysAreCut) {
  constexpr int32_t kLength = 6500;
  const Cache cache(bench, {1, 32, 0, {DType::bf16, 32}}, kLength);
  const Tensor queries = bench.normal({2, 2, 32});  // with two heads, a quarter of the scores tie at 0
  const Tensor weights = bench.normal({2, 2});
  const Source source = cache.ranges({0, kLength, 0, kLength});
  const Values scores = select_top_k(*tuned, queries, weights, {source}, kLength).scores;
  for (const int64_t k : {1, 133, 3000}) {
    std::vector<int32_t> expected;
    for (const float* row : {scores.data(), &scores[kLength]}) {
      std::vector<int32_t> order(kLength);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return row[a] > row[b]; });
      std::sort(order.begin(), order.begin() + k);
      expected.insert(expected.end(), order.begin(), order.begin() + k);
    }
    EXPECT_EQ(select_top_k(*tuned, queries, weights, {source}, k).rows, expected);
    EXPECT_EQ(select_top_k(*with_threads(1), queries, weights, {source}, k).rows, expected);
    EXPECT_EQ(select_top_k(*with_threads(1), queries, weights,
                           {cache.ranges({0, 77, 0, 77}), cache.ranges({77, kLength, 77, kLength})}, k)
                  .rows,
              expected);
  }
}

}  // namespace
}  // namespace farspan::test
