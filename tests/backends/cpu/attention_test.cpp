#include "backends/cpu/elders.h"
#include "backends/paged_case.h"

namespace farspan::test {
namespace {

FARSPAN_SUITE_OVER(Attention, cpu_variants_of_all_formats);

// Attends over pages in the variant's format.
Values attend_packed(Backend& backend, const std::vector<SequenceCase>& cases, PagingOptions options = {}) {
  options.format = Attention::GetParam().cache;
  return attend_paged(backend, cases, options);
}

TEST_P(Attention, MatchesTheReferenceAtAwkwardShapes) {
  for (const Heads& heads :
       {Heads{4, 2, 32, 32}, Heads{3, 3, 7, 5}, Heads{9, 3, 64, 64}, Heads{2, 1, 130, 72}}) {
    const std::vector cases{causal_case(bench, heads, 70, 70), causal_case(bench, heads, 300, 1),
                            causal_case(bench, heads, 1, 1), causal_case(bench, heads, 530, 20, 100)};
    EXPECT_LT(relative_error(attend_packed(*tuned, cases), attend_packed(*reference, cases)), tolerance())
        << heads.key_width;
  }
}

TEST_P(Attention, HasTheBitsOfAnInstructionSetThatRoundsAlike) {
  const CpuOptions other = with_elder(GetParam().options);
  if (other.instruction_set == GetParam().options.instruction_set) GTEST_SKIP();
  const auto elder = make_cpu_backend(other);
  for (const Heads& heads : {Heads{1, 1, 7, 5}, Heads{2, 1, 130, 72}}) {
    std::vector cases{causal_case(bench, heads, 300, 60, 100)};
    for (const int queries : {1, 3, 7, 9, 10, 11}) cases.push_back(causal_case(bench, heads, 70, queries));
    EXPECT_TRUE(same_bits(attend_packed(*tuned, cases), attend_packed(*elder, cases))) << heads.key_width;
  }
}

TEST_P(Attention, MatchesTheReferenceAcrossSegments) {
  const std::vector cases{causal_case(bench, {2, 1}, 2 * kSegmentKeys + 3, 8)};
  EXPECT_LT(relative_error(attend_packed(*tuned, cases), attend_packed(*reference, cases)), tolerance());
}

TEST_P(Attention, UnusedMemoryDoesNotReachTheResult) {
  const std::vector cases{causal_case(bench, {}, 13, 13), causal_case(bench, {}, 261, 2)};
  const Values clean = attend_packed(*tuned, cases, {.unused_byte = 0});
  for (const uint8_t byte : {0xFF, 0x7F, 0x46, 0x80}) {
    EXPECT_TRUE(same_bits(attend_packed(*tuned, cases, {.unused_byte = byte}), clean)) << int{byte};
  }
}

TEST_P(Attention, ALaterKeyDoesNotReachAnEarlierQuery) {
  const SequenceCase whole = causal_case(bench, {}, 40, 40);
  const Values earlier = attend_packed(*tuned, {whole.only(0, 21)});
  for (const float poison : {NAN, INFINITY, 1e30F}) {
    *whole.keys.at<float>(21, 0, 3) = *whole.values.at<float>(21, 1, 3) = poison;
    const Values all = attend_packed(*tuned, {whole});
    EXPECT_TRUE(same_bits({all.begin(), all.begin() + std::ssize(earlier)}, earlier)) << poison;
  }
}

TEST_P(Attention, AQueryWithNoKeysGivesZeros) {
  SequenceCase some = causal_case(bench, {}, 5, 3);
  some.ranges = {0, 0, 0, 5, 3, 3};
  const Values out = attend_packed(*tuned, {some});
  const auto row = std::ssize(out) / 3;
  EXPECT_EQ(std::ranges::count(out, 0.0F), 2 * row);
  EXPECT_TRUE(same_bits({out.begin() + row, out.end() - row}, attend_packed(*tuned, {some.only(1, 2)})));
}

TEST_P(Attention, ValuesThatShareASignDoNotOverflow) {
  const Heads heads{1, 1};
  SequenceCase equal = causal_case(bench, heads, 4096, 1);
  equal.keys = bench.filled(equal.keys.shape, 1);
  equal.values = bench.filled(equal.values.shape, 3);
  EXPECT_LT(relative_error(attend_packed(*tuned, {equal}), Values(32, 3)), 1e-6);

  equal.values = bench.normal(equal.values.shape, 1, 10);
  EXPECT_LT(relative_error(attend_packed(*tuned, {equal}), attend_packed(*reference, {equal})), tolerance());

  equal.queries = bench.filled(equal.queries.shape, 1);
  std::fill_n(equal.keys.at<float>(1234), 32, 20.0F);
  EXPECT_LT(relative_error(attend_packed(*tuned, {equal}), values_of(equal.values[1234])), tolerance());
}

TEST_P(Attention, ValuesAtTheirPeakDoNotOverflowUnderAnyProbabilities) {
  SequenceCase one = causal_case(bench, {4, 1}, 300, 100);
  for (const float value : {3.0F, -3.0F}) {
    one.values = bench.filled(one.values.shape, value);
    EXPECT_LT(relative_error(attend_packed(*tuned, {one}), Values(100 * 4 * 32, value)), tolerance());
  }
}

// Each other key has a thousandth of the first one's probability, and together they have most of it.
TEST_P(Attention, ASinkKeyDoesNotRoundTheRestOfItsTileAway) {
  SequenceCase one = causal_case(bench, {1, 1}, 4096, 1);
  one.queries = bench.filled(one.queries.shape, 0.25F);
  one.values = bench.normal(one.values.shape, 1, 10);
  std::fill_n(one.keys.at<float>(0), 32, std::log(1000.0F) * 4 / std::sqrt(32.0F));
  EXPECT_LT(relative_error(attend_packed(*tuned, {one}), attend_packed(*reference, {one})), tolerance());
}

TEST_P(Attention, BalancingUndoesAnOutlierChannel) {
  const SequenceCase one = causal_case(bench, {2, 1}, 50, 4);
  const Values plain = attend_packed(*tuned, {one});
  const Tensor balance = bench.filled({1, 32}, 1);
  *balance.at<float>(0, 9) = 256;
  for (int64_t row = 0; row < 50; ++row) *one.keys.at<float>(row, 0, 9) *= 256;
  for (int64_t row = 0; row < 8; ++row) *one.queries.at<float>(row / 2, row % 2, 9) /= 256;
  EXPECT_TRUE(same_bits(attend_packed(*tuned, {one}, {.key_balance = balance}), plain));
}

TEST_P(Attention, BalancingUndoesAnOutlierAmongTheValues) {
  const SequenceCase one = causal_case(bench, {4, 2}, 1100, 4);
  Values expected = attend_packed(*tuned, {one});
  const int64_t width = one.values.shape[2];
  const Tensor balance = bench.filled({2, width}, 1);
  *balance.at<float>(1, 9) = 256;
  for (int64_t row = 0; row < 1100; ++row) *one.values.at<float>(row, 1, 9) *= 256;
  const int64_t heads = one.queries.shape[1];
  for (int64_t row = 0; row < 4 * heads; ++row)
    expected[row * width + 9] *= row % heads < heads / 2 ? 1 : 256;
  EXPECT_TRUE(same_bits(attend_packed(*tuned, {one}, {.value_balance = balance}), expected));
}

TEST_P(Attention, SameBitsHoweverItIsRun) {
  const Heads heads{3, 1, 16, 16};
  const SequenceCase one = causal_case(bench, heads, 2 * kSegmentKeys + 70, 140);
  const Values whole = attend_packed(*tuned, {one});
  EXPECT_TRUE(same_bits(attend_packed(*with_threads(1), {one}, {.page_rows = 16}), whole));
  EXPECT_TRUE(same_bits(attend_packed(*with_threads(7), {one}, {.page_rows = 4096}), whole));
  EXPECT_TRUE(same_bits(attend_packed(*tuned, {one}, {.cuts = {kSegmentKeys, 2 * kSegmentKeys}}), whole));

  // With so many threads, a few rows are split by tile and by head.
  const auto many = with_threads(24);
  const int64_t row = heads.query * heads.value_width;
  for (const auto& [begin, end] : {std::pair{0, 1}, {69, 71}, {70, 71}, {100, 123}, {139, 140}}) {
    EXPECT_TRUE(same_bits(attend_packed(*many, {one.only(begin, end)}),
                          {&whole[begin * row], whole.data() + end * row}))
        << begin;
    Values part = attend_packed(*tuned, {one.only(begin, end), causal_case(bench, heads, 9, 9)});
    part.resize((end - begin) * row);
    EXPECT_TRUE(same_bits(part, {whole.begin() + begin * row, whole.begin() + end * row})) << begin;
  }
}

TEST_P(Attention, AnyCutOfTheKeysFoldsToTheWhole) {
  const std::vector cases{causal_case(bench, {}, 600, 5)};
  const Values whole = attend_packed(*reference, cases);
  for (int round = 0; round < 4; ++round) {
    std::vector<int32_t> cuts(3);
    for (int32_t& cut : cuts) cut = static_cast<int32_t>(bench.random()() % 700);
    std::ranges::sort(cuts);
    EXPECT_LT(relative_error(attend_packed(*tuned, cases, {.cuts = cuts}), whole), tolerance());
  }
}

TEST_P(Attention, ReadsPagesPastFourGibibytes) {
  const TrackSpec spec{.heads = 1, .key_width = 576, .value_width = 512};
  const SequenceCase one = causal_case(bench, {2, 1, 576, 512}, 20, 1);
  const int64_t page_bytes = cpu_page_rules().packed_bytes(spec, GetParam().cache, 64);
  const auto far = static_cast<int32_t>((int64_t{5} << 30) / page_bytes);
  const Reservation memory((far + 1) * page_bytes);
  const PackedPages pages{spec, memory.data(), 64, page_bytes, GetParam().cache};
  std::vector<int32_t> rows(20);
  std::iota(rows.begin(), rows.end(), 0);
  const Tensor table = bench.integers({far}, {1, 1});
  tuned->write_rows(pages, {bench.integers({0, 20}), table}, bench.integers(rows), one.keys, one.values);

  const Partial partial{bench.filled({1, 2}, 0), bench.filled({1, 2}, 0), bench.filled({1, 2, 512}, 0)};
  tuned->clear(partial);
  tuned->attend(one.queries, {pages, {bench.integers({0, 1}), table}, bench.integers(one.ranges, {1, 2})},
                1 / 24.0F, partial);
  tuned->finish(partial, {}, {});
  EXPECT_TRUE(same_bits(values_of(partial.values), attend_packed(*tuned, {one})));
}

}  // namespace
}  // namespace farspan::test
