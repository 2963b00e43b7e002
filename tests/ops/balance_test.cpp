#include "ops/balance.h"

#include "backends/harness.h"

namespace farspan::test {
namespace {

class Balance : public testing::Test {
 protected:
  void scale_column(int64_t column, float factor, int64_t rows = 300) const {
    for (int64_t row = 0; row < rows; ++row) *weights.at<float>(row, column) *= factor;
  }
  Values balance(const Tensor& input_sizes = {}, WeightFormat format = WeightFormat::bits16) const {
    const Weight whole(weights);
    return matrix_balance(std::array{whole.rows(0, 100), whole.rows(100, 300)}, false, input_sizes, format);
  }

  Workbench bench;
  Tensor weights = bench.normal({300, 40});
};

TEST_F(Balance, LeavesOrdinaryColumnsAloneWhateverTheRowsSizes) {
  for (int64_t column = 0; column < 40; ++column) scale_column(column, 1000, 7);
  EXPECT_TRUE(balance().empty());
}

TEST_F(Balance, IsNotMovedByAFewLargeWeightsNorByZerosAndNans) {
  scale_column(1, 1e4, 5);
  scale_column(2, 1e-6, 150);
  scale_column(3, 0);
  scale_column(4, 0, 200);
  scale_column(5, NAN, 1);
  EXPECT_TRUE(balance().empty());
}

TEST_F(Balance, MakesColumnsEquallyLarge) {
  scale_column(1, 0x1p12F);
  scale_column(2, 0x1p-12F);
  Values expected(40, 1);
  expected[1] = 0x1p-12F;
  expected[2] = 0x1p12F;
  EXPECT_EQ(balance(), expected);
}

TEST_F(Balance, SharesALargeTermAndDoesNotTrustASmallOne) {
  const Tensor input_sizes = bench.filled({40}, 3);
  *input_sizes.at<float>(1) *= -64;
  *input_sizes.at<float>(2) /= 64;
  Values expected(40, 1);
  expected[1] = 8;
  EXPECT_EQ(balance(input_sizes), expected);
}

TEST_F(Balance, GivesBytesThreeQuartersOfALargeTerm) {
  std::fill_n(weights.at<float>(), weights.shape.elements(), 0.5F);
  scale_column(2, NAN);
  const Tensor input_sizes = bench.filled({40}, 3);
  *input_sizes.at<float>(1) *= 81;
  const Values factors = balance(input_sizes, WeightFormat::int8);
  ASSERT_EQ(factors.size(), 40);
  EXPECT_FLOAT_EQ(factors[1], 27);
  EXPECT_EQ(std::ranges::count(factors, 1.0F), 39);
}

TEST(CacheBalance, UndoesAKeysOutlierInBothHalvesOfItsPair) {
  // Four query heads and two key heads of three pairs.
  Values queries(24, 1);
  Values keys(12, 2);
  for (const int channel : {1, 4}) {
    keys[6 + channel] *= 64;
    queries[12 + channel] /= 64;
    queries[18 + channel] /= 64;
  }
  EXPECT_EQ(cache_balance(keys, queries, 6), (Values{1, 1, 1, 1, 1, 1, 1, 64, 1, 1, 64, 1}));
  EXPECT_EQ(cache_balance(keys, Values(24, 0), 6), Values(12, 1));
}

TEST(CacheBalance, HalvesAnExponentThatNoReaderUndoesAndBringsRowsNearOne) {
  EXPECT_EQ(cache_balance(Values{1, -64, 1, 0, 1, INFINITY, NAN}, Values(7, 1), 7),
            (Values{1, 8, 1, 1, 1, 1, 1}));
  EXPECT_EQ(cache_balance(Values(3, 0x1p20F), Values(3, 1), 3), Values(3, 0x1p20F));
}

TEST(CacheBalance, PairsFollowTheRotation) {
  EXPECT_EQ(sizes_by_pair({9, 1, 7, 7, 1}, {5, 1, 4, Rotation::half_split}), (Values{9, 5, 5, 5, 5}));
  EXPECT_EQ(sizes_by_pair({9, 1, 7, 2, 2}, {5, 1, 4, Rotation::interleaved}), (Values{9, 5, 5, 2, 2}));
}

}  // namespace
}  // namespace farspan::test
