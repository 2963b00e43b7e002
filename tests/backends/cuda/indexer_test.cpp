#include "backends/cuda/indexer/indexer.h"

#include "backends/cuda/harness.h"
#include "backends/row_case.h"
#include "support/refuses.h"

namespace farspan::test {
namespace {

// Those of DeepSeek-V3.2 and V4.
const Format kFp8Keys{DType::e4m3, 128, 1, DType::e8m0};
const Format kFp4Keys{DType::e2m1x2, 128, 4, DType::e8m0};
const Format kF16Keys{DType::f16, 128};
const Format kBf16Keys{DType::bf16, 128};
constexpr double kFloat32Tolerance = 2e-6;

// Slots that hold no row have a score of 0.
struct Selected {
  std::vector<int32_t> rows;
  Values scores;

  Selected part(int64_t begin, int64_t end) const {
    return {{rows.begin() + begin, rows.begin() + end}, part_of(scores, begin, end)};
  }
  bool operator==(const Selected& other) const {
    return rows == other.rows && same_bits(scores, other.scores);
  }
};

struct Asked {
  Tensor queries;
  Tensor weights;

  Asked slice(int64_t begin, int64_t end) const {
    return {queries.slice(0, begin, end), weights.slice(0, begin, end)};
  }
};

Source exactly(Source source) {
  source.exact = true;
  return source;
}

class CudaTopK : public CudaTest {
 protected:
  // Each is a slice of a wider tensor.
  Asked ask(int64_t tokens, int64_t heads, int64_t width) {
    return {bench.normal({tokens, heads + 1, width + 1}).slice(1, 1, heads + 1).slice(2, 1, width + 1),
            bench.normal({tokens, heads + 1}).slice(1, 1, heads + 1)};
  }
  // The score of a key of one channel is then that channel.
  Asked ask_for_keys(int64_t tokens) {
    const Tensor signs = bench.filled({tokens, 2}, 1);
    for (int64_t t = 0; t < tokens; ++t) *signs.at<float>(t, 1) = -1;
    return {signs.split_last(1), signs};
  }

  Selected selected(const Asked& asked, const std::vector<Source>& sources, int64_t k,
                    int64_t scratch_bytes = cuda::kTopKScratchBytes) {
    return with_top_k(asked, k, [&](const TopK& topk) {
      cuda::clear(topk, nullptr);
      for (const Source& source : sources)
        cuda::select_top_k(asked.queries, asked.weights, source, topk, {nullptr, bench.arena()},
                           scratch_bytes);
    });
  }
  Selected expected(const Asked& asked, const Source& source, int64_t k) {
    return with_top_k(asked, k, [&](const TopK& topk) {
      reference->clear(topk);
      reference->select_top_k(asked.queries, asked.weights, source, topk);
    });
  }
  // k has room for every key.
  double error_of(const Asked& asked, const Source& source, int64_t k) {
    const Selected all = selected(asked, {source}, k);
    const Selected wanted = expected(asked, source, k);
    EXPECT_EQ(all.rows, wanted.rows);
    return relative_error(all.scores, wanted.scores);
  }

  Cache cache_of(const Format& format, int64_t page_rows, int32_t length) {
    return {bench, {1, page_rows, 0, format}, length};
  }
  // As the engine lays them out: each row's scales follow its codes.
  void interleave(Cache& cache) {
    Channels& key = cache.pages.key;
    const int64_t code_bytes = key.codes.shape[3];
    const int64_t row_bytes = round_up(code_bytes + key.scales.shape[3] * size_of(key.scales.dtype), 4);
    const Tensor rows =
        bench.arena().tensor({key.codes.shape[0], key.codes.shape[1], 1, row_bytes}, DType::u8);
    std::memset(rows.data, 0xFF, rows.bytes());
    key.codes.data = rows.data;
    key.scales.data = rows.address(0, 0, 0, code_bytes);
    for (int axis = 0; axis < 3; ++axis) {
      key.codes.strides[axis] = rows.strides[axis];
      key.scales.strides[axis] = rows.strides[axis] / size_of(key.scales.dtype);
    }
    cache.write();
  }
  // Keys of one channel, key(row).
  template <class Key>
  Cache plain_keys(int32_t length, Key key) {
    Cache cache = cache_of({DType::f32, 1}, 64, length);
    for (int32_t row = 0; row < length; ++row) *cache.keys.at<float>(row) = key(row);
    cache.write();
    return cache;
  }

 private:
  template <class Fill>
  Selected with_top_k(const Asked& asked, int64_t k, Fill fill) {
    constexpr float kUntouched = 7;
    const int64_t tokens = asked.queries.shape[0];
    const Tensor scores = bench.filled({tokens, k + 1}, kUntouched);
    const Tensor rows = bench.integers(std::vector(tokens * (k + 2), 7), {tokens, k + 2});
    fill(TopK{scores.slice(1, 0, k), rows.slice(1, 0, k)});
    Selected out;
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t slot = 0; slot < k; ++slot) {
        out.rows.push_back(*rows.at<int32_t>(t, slot));
        out.scores.push_back(out.rows.back() < 0 ? 0 : *scores.at<float>(t, slot));
      }
      EXPECT_EQ(*scores.at<float>(t, k), kUntouched);
      EXPECT_EQ(*rows.at<int32_t>(t, k), 7);
    }
    return out;
  }
};

TEST_F(CudaTopK, ScoresOnTensorCoresMatchTheReferenceInEachFormat) {
  const std::vector<std::pair<Format, int64_t>> cases{{kFp8Keys, 64},
                                                      {kFp4Keys, 64},
                                                      {kF16Keys, 64},
                                                      {kBf16Keys, 33},
                                                      {{DType::e4m3, 96, 3, DType::f32, Scaling::exact}, 32},
                                                      {{DType::e4m3, 40}, 5},
                                                      {{DType::e2m1x2, 24, 1, DType::e8m0}, 1},
                                                      {{DType::f16, 8}, 9},
                                                      {{DType::bf16, 72}, 7}};
  for (const auto& [format, heads] : cases) {
    const Cache cache = cache_of(format, 7, 150);
    const Asked asked = ask(3, heads, format.width);
    EXPECT_LT(error_of(asked, cache.ranges({19, 150, 5, 5, 70, 83}), 140), kTolerance) << format.width;
  }
}

TEST_F(CudaTopK, ExactScoresMatchTheReferenceInEachFormat) {
  const std::vector<std::pair<Layout, int64_t>> cases{
      {{1, 32, 0, kFp8Keys}, 64},
      {{1, 5, 0, kFp4Keys}, 20},
      {{1, 1, 0, {DType::f16, 33}}, 8},
      {{1, 16, 0, {DType::bf16, 7}}, 70},
      {{1, 16, 0, {DType::e4m3, 45, 3, DType::f32, Scaling::exact}, {DType::bf16, 35}}, 3}};
  for (const auto& [layout, heads] : cases) {
    const Cache cache(bench, layout, 150);
    const Asked asked = ask(3, heads, cache.keys.shape[2]);
    EXPECT_LT(error_of(asked, exactly(cache.ranges({19, 150, 5, 5, 70, 83})), 140), kFloat32Tolerance)
        << heads;
  }
}

TEST_F(CudaTopK, WhatTensorCoresCannotTakeGoesInFloat32) {
  const std::vector<std::pair<Layout, int64_t>> cases{
      {{1, 8, 0, {DType::f32, 32}}, 4},     {{1, 8, 0, {DType::f16, 136}}, 4},
      {{1, 8, 0, {DType::f16, 12}}, 4},     {{1, 8, 0, {DType::f16, 16}}, 65},
      {{1, 8, 0, {DType::e4m3, 32, 2}}, 4}, {{1, 8, 0, {DType::f16, 16}, {DType::f16, 16}}, 4}};
  for (const auto& [layout, heads] : cases) {
    const Cache cache(bench, layout, 20);
    EXPECT_LT(error_of(ask(1, heads, cache.keys.shape[2]), cache.ranges({0, 20}), 20), kFloat32Tolerance);
  }
}

TEST_F(CudaTopK, ReadsSlicesOfWiderRows) {
  for (const int64_t first : {1, 2, 8}) {
    Cache cache = cache_of({DType::bf16, 48}, 8, 40);
    cache.pages.key.codes = cache.pages.key.codes.slice(3, first, first + 32);
    EXPECT_LT(error_of(ask(2, 4, 32), cache.ranges({0, 40, 3, 9}), 40), kTolerance) << first;
  }
}

// The keys go round the stages of the copies more than once.
TEST_F(CudaTopK, TheCachesRowsGiveTheSameBits) {
  for (const Format& format : {kFp8Keys, kFp4Keys, Format{DType::e4m3, 64, 2, DType::f32}}) {
    for (const int64_t page_rows : {32, 8}) {
      Cache cache = cache_of(format, page_rows, 290);
      const Asked asked = ask(1, 3, format.width);
      const Selected apart = selected(asked, {cache.ranges({21, 290})}, 290);
      interleave(cache);
      EXPECT_TRUE(selected(asked, {cache.ranges({21, 290})}, 290) == apart) << format.width;
    }
  }
}

// With a table this wide, a block has many tiles.
TEST_F(CudaTopK, ALongSpanOfKeysMatchesTheReference) {
  for (const Format& format : {Format{DType::e2m1x2, 32, 1, DType::e8m0}, Format{DType::f16, 16}}) {
    Cache cache = cache_of(format, 1024, 1100);
    if (format.groups > 0) interleave(cache);
    Source source = cache.ranges({3, 1100});
    std::vector<int32_t> table(1024, 1 << 30);
    std::copy_n(source.sequences.block_table.at<int32_t>(), 2, table.begin());
    source.sequences.block_table = bench.integers(table, {1, 1024});
    EXPECT_LT(error_of(ask(1, 2, format.width), source, 1100), kTolerance);
  }
}

TEST_F(CudaTopK, KeysAndQueriesOfAnySizeKeepTheirBits) {
  for (const Format& format : {kFp4Keys, kBf16Keys}) {
    Cache cache = cache_of(format, 16, 20);
    const Asked asked{bench.normal({1, 4, 128}), bench.normal({1, 4})};
    Selected plain = selected(asked, {cache.ranges({0, 20})}, 20);
    for (int64_t i = 0; i < 20 * 128; ++i) cache.keys.at<float>()[i] *= i / 128 % 2 == 0 ? 0x1p40F : 0x1p-40F;
    cache.write();
    for (int64_t head = 0; head < 4; ++head) {
      const float size = head % 2 == 0 ? 0x1p30F : 0x1p-30F;
      for (float& value : std::span(asked.queries.at<float>(0, head), 128)) value *= size;
      *asked.weights.at<float>(0, head) /= size;
    }
    for (int64_t row = 0; row < 20; ++row) plain.scores[row] *= row % 2 == 0 ? 0x1p40F : 0x1p-40F;
    EXPECT_TRUE(selected(asked, {cache.ranges({0, 20})}, 20) == plain);
  }
}

// Each query picks out one channel, and the groups' scales lie far apart.
TEST_F(CudaTopK, CodesAreDecodedExactly) {
  for (const Format& format : {kFp4Keys, Format{DType::e4m3, 128, 4, DType::e8m0}}) {
    Cache cache = cache_of(format, 16, 16);
    for (int64_t i = 0; i < 16 * 128; ++i) cache.keys.at<float>()[i] *= std::ldexp(1.0F, 6 * (i / 32 % 4));
    cache.write();
    const Asked asked{bench.filled({16, 2, 128}, 0), ask_for_keys(16).weights};
    std::vector<int32_t> bounds;
    for (int64_t t = 0; t < 16; ++t) {
      *asked.queries.at<float>(t, 0, 8 * t + t % 8) = 1;
      *asked.queries.at<float>(t, 1, 8 * t + t % 8) = -1;
      bounds.insert(bounds.end(), {0, 16});
    }
    EXPECT_EQ(error_of(asked, cache.ranges(bounds), 16), 0);
  }
}

TEST_F(CudaTopK, ANanKeyIsTheBestAndSpoilsNoOther) {
  for (const Format& format : {kFp8Keys, Format{DType::e4m3, 128}, kFp4Keys, kF16Keys, kBf16Keys}) {
    Cache cache = cache_of(format, 16, 30);
    const Asked asked = ask(1, 3, 128);
    for (const bool exact : {false, true}) {
      Source source = cache.ranges({0, 30});
      source.exact = exact;
      *cache.keys.at<float>(21, 0, 77) = 0;
      cache.write();
      Selected clean = selected(asked, {source}, 30);
      *cache.keys.at<float>(21, 0, 77) = NAN;
      cache.write();
      const Selected best = selected(asked, {source}, 1);
      EXPECT_EQ(best.rows[0], 21);
      EXPECT_TRUE(all_nan(best.scores));
      clean.scores[21] = best.scores[0];
      EXPECT_TRUE(selected(asked, {source}, 30) == clean);
    }
  }
}

TEST_F(CudaTopK, ANanQueryTakesTheFirstRows) {
  const Cache cache = cache_of({DType::f16, 16}, 16, 30);
  const Asked asked = ask(2, 3, 16);
  *asked.queries.at<float>(0, 2, 5) = NAN;
  *asked.weights.at<float>(1, 1) = NAN;
  const Source source = cache.ranges({4, 30, 0, 30});
  for (const Source& either : {source, exactly(source)})
    EXPECT_EQ(selected(asked, {either}, 2).rows, std::vector({4, 5, 0, 1}));
}

// The first and the last token are in no sequence.
TEST_F(CudaTopK, EachSequenceReadsItsOwnPages) {
  const Cache cache = cache_of({DType::f16, 16}, 4, 80);
  const std::vector<std::vector<int32_t>> batches{{1, 2, 2, 11, 17},
                                                  {1, 2, 3, 3, 9, 10, 11, 12, 13, 14, 15, 16, 16, 17}};
  for (const std::vector<int32_t>& starts : batches) {
    std::vector<int32_t> bounds;
    for (int32_t t = 0; t < 18; ++t) bounds.insert(bounds.end(), {t % 3, 12 - t % 5});
    Source source = cache.ranges(bounds);
    std::vector<int32_t> table(3 * (starts.size() - 1));
    for (int32_t& page : table) page = source.sequences.block_table.at<int32_t>()[bench.random()() % 20];
    source.sequences = {bench.integers(starts), bench.integers(table, {std::ssize(starts) - 1, 3})};
    const Asked asked = ask(18, 2, 16);
    EXPECT_LT(error_of(asked, source, 12), kTolerance);
    EXPECT_LT(error_of(asked, exactly(source), 12), kFloat32Tolerance);
    for (const Source& either : {source, exactly(source)})
      EXPECT_TRUE(selected(asked, {either}, 5, either.exact ? 1000 : 150'000) ==
                  selected(asked, {either}, 5));
  }
}

TEST_F(CudaTopK, TiesZerosInfinitiesAndNansAreOrderedAsInTheReference) {
  const Values odd{NAN, -NAN, INFINITY, -INFINITY, 0.0F, -0.0F, 1e-42F, -1e-42F, 3e38F, -3e38F};
  const Cache cache = plain_keys(700, [&](int32_t /*row*/) {
    const auto draw = static_cast<int32_t>(bench.random()() % 40);
    // Most differ only in the last digit that the search looks at.
    return draw < 10 ? odd[draw]
                     : (1 + 0x1p-23F * static_cast<float>(draw >> 1)) * (draw % 2 == 0 ? 1.0F : -1.0F);
  });
  const Source source = cache.ranges({0, 700, 333, 690});
  for (const int64_t k : {1, 40, 60, 200, 356, 357, 358, 500, 690})
    EXPECT_TRUE(selected(ask_for_keys(2), {source}, k) == expected(ask_for_keys(2), source, k)) << k;
}

// The tokens need three levels of selection, two and one.
TEST_F(CudaTopK, ManyKeysAreSelectedInLevels) {
  constexpr int32_t kLength = 140'000;
  const Cache cache =
      plain_keys(kLength, [&](int32_t /*row*/) { return static_cast<float>(bench.random()() % 999); });
  const Asked asked = ask_for_keys(3);
  const Source source = cache.ranges({0, kLength, 100, 100 + (1 << 14) + 1, 50, 50 + (1 << 14)});
  EXPECT_TRUE(selected(asked, {source}, 2048) == expected(asked, source, 2048));
  // What is held goes through the levels too, here with a k that lengthens the spans.
  EXPECT_TRUE(selected(asked.slice(0, 1), {cache.ranges({9, 3000}), cache.ranges({3000, 50'000})}, 5001) ==
              expected(asked.slice(0, 1), cache.ranges({9, 50'000}), 5001));
}

TEST_F(CudaTopK, SameBitsHoweverTheWorkIsCut) {
  const Cache cache = cache_of({DType::e4m3, 32, 1, DType::e8m0}, 32, 1100);
  const Asked asked = ask(3, 2, 32);  // with two heads, a quarter of the scores tie at 0
  constexpr int64_t kBest = 150;
  for (const bool exact : {false, true}) {
    const auto part = [&](const std::vector<int32_t>& bounds, int64_t first_row = 0) {
      Source source = cache.ranges(bounds);
      source.exact = exact;
      source.first_row = first_row;
      Tensor& table = source.sequences.block_table;
      table = table.slice(1, first_row / 32, table.shape[1]);
      return source;
    };
    const Source all = part({700, 1100, 1030, 1099, 720, 1000});
    const Selected whole = selected(asked, {all}, kBest);
    EXPECT_TRUE(selected(asked.slice(2, 3), {part({720, 1000})}, kBest) == whole.part(2 * kBest, 3 * kBest));
    EXPECT_TRUE(selected(asked,
                         {part({700, 777, 0, 0, 720, 777}), part({777, 1024, 0, 0, 777, 1000}),
                          part({0, 76, 6, 75, 0, 0}, 1024)},
                         kBest) == whole);
    const int64_t once = launches_of([&] { selected(asked, {all}, kBest); });
    EXPECT_GT(
        launches_of([&] { EXPECT_TRUE(selected(asked, {all}, kBest, exact ? 8000 : 40'000) == whole); }),
        3 * once);
  }
}

TEST_F(CudaTopK, ScratchMemoryIsBounded) {
  const Cache cache = cache_of({DType::f16, 8}, 1 << 14, 10);
  const Asked asked = ask(2, 1, 8);
  const Source source = cache.ranges({0, 10, 0, 10});
  const TopK topk{bench.filled({2, 4}, 0), bench.integers(std::vector(8, -1), {2, 4})};
  constexpr int64_t kAllowed = 120'000;
  const auto next_bytes = [&] { return std::span(bench.arena().bytes(4 * kAllowed), 4 * kAllowed); };
  {
    const Arena::Scope scope(bench.arena());
    std::ranges::fill(next_bytes(), std::byte{0xAB});
  }
  cuda::select_top_k(asked.queries, asked.weights, source, topk, {nullptr, bench.arena()}, kAllowed);
  const std::span<std::byte> room = next_bytes();
  const auto touched = [](std::byte byte) { return byte != std::byte{0xAB}; };
  EXPECT_TRUE(std::ranges::any_of(room.first(kAllowed), touched));
  EXPECT_TRUE(std::ranges::none_of(room.subspan(kAllowed), touched));
}

TEST_F(CudaTopK, RefusesWhatItCannotSelect) {
  const Cache cache = cache_of({DType::f16, 8}, 4, 4);
  const Asked asked = ask(1, 1, 8);
  Source source = cache.ranges({0, 4});
  EXPECT_TRUE(refuses([&] { selected(asked, {cache.lists({0, 1})}, 1); }, {"not index lists"}));
  EXPECT_TRUE(refuses([&] { selected(asked, {source}, 1, 100); }, {"bytes of scratch memory", "got 100"}));
  const TopK with_errors{bench.filled({1, 1}, 0), bench.integers({-1}, {1, 1}), bench.filled({1}, 0)};
  EXPECT_TRUE(refuses(
      [&] {
        cuda::select_top_k(asked.queries, asked.weights, source, with_errors, {nullptr, bench.arena()});
      },
      {"errors"}));
  source.first_row = 1 << 30;
  EXPECT_TRUE(refuses([&] { selected(asked, {source}, 1); }, {"2^30 rows"}));
}

TEST_F(CudaTopK, NoTokensLaunchNothing) {
  Source source = cache_of({DType::f16, 8}, 4, 4).ranges({0, 4});
  source.ranges = source.ranges.slice(0, 0, 0);
  EXPECT_EQ(launches_of([&] { selected(ask(1, 1, 8).slice(0, 0), {source}, 3); }), 0);
}

}  // namespace
}  // namespace farspan::test
