#include "backends/cuda/rows/integers.h"

#include <gmock/gmock.h>

#include "backends/cuda/harness.h"

namespace farspan::test {
namespace {

class CudaIntegers : public CudaTest {};

TEST_F(CudaIntegers, AreClampedAndPaddedFromAnyStrides) {
  constexpr int64_t kColumns = 1100;
  const Tensor columns_first = bench.arena().tensor({kColumns, 2}, DType::i64);
  const Tensor x{columns_first.address(kColumns - 1), DType::i64, {2, kColumns}, {1, -2}};
  std::vector<int32_t> expected(2 * (kColumns + 3), 7);
  for (int64_t row = 0; row < 2; ++row) {
    for (int64_t column = 0; column < kColumns + 2; ++column) {
      const int64_t value = column < kColumns ? (column - 550) * (row == 0 ? 3 : 4'000'000) : -1;
      if (column < kColumns) *x.at<int64_t>(row, column) = value;
      expected[row * (kColumns + 3) + column] =
          static_cast<int32_t>(std::clamp<int64_t>(value, INT32_MIN, INT32_MAX));
    }
  }
  const Tensor out = bench.integers(std::vector<int32_t>(expected.size(), 7), {2, kColumns + 3});
  cuda::copy_integers(x, out.slice(1, 0, kColumns + 2), nullptr);
  EXPECT_THAT(expected, testing::ElementsAreArray(out.at<int32_t>(), expected.size()));
}

// The library names a fault from a copy on the host, where a false alarm would only cost time.
TEST_F(CudaIntegers, AListIsAtFaultJustWhereItsRowHasNoPage) {
  const RowPages pages{.key = {bench.arena().tensor({3, 4, 1, 8})}, .value_width = 8};
  const Sequences sequences{bench.integers({0, 1, 1, 2}),
                            bench.integers({2, 3, 0, 0, 0, 0, -1, 1, 0}, {3, 3})};
  const Tensor rows = bench.integers({20, 20, 10});
  const auto sound_rows_of = [&](int64_t token) {
    std::vector<int32_t> sound;
    for (int32_t row = -2; row <= 20; ++row) {
      const Tensor indices = bench.integers({0, -1, 4, -1}, {2, 2});
      *indices.at<int32_t>(token, 1) = row;
      const Tensor fault = bench.integers({0});
      cuda::check_lists({.pages = pages, .sequences = sequences, .indices = indices}, rows, fault, nullptr);
      if (*fault.at<int32_t>() == 0) sound.push_back(row);
    }
    return sound;
  };
  EXPECT_THAT(sound_rows_of(0), testing::ElementsAre(-1, 0, 1, 2, 3, 8, 9, 10, 11));
  EXPECT_THAT(sound_rows_of(1), testing::ElementsAre(-1, 4, 5, 6, 7, 8, 9));
}

}  // namespace
}  // namespace farspan::test
