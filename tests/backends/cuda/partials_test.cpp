#include "backends/cuda/attention_harness.h"

namespace farspan::test {
namespace {

using CudaPartials = CudaAttentionTest;

TEST_F(CudaPartials, MergeAndFinishMatchTheReferenceOnStridedRows) {
  const Tensor first = bench.normal({3, 2, 150});
  const Tensor second = bench.normal({3, 4, 160}).slice(1, 1, 3).slice(2, 5, 155);
  const Tensor first_lse = bench.normal({3, 2}, 3);
  const Tensor second_lse = bench.normal({3, 2}, 3);
  *first_lse.at<float>(0, 0) = *first_lse.at<float>(2, 1) = -INFINITY;
  *second_lse.at<float>(1, 0) = *second_lse.at<float>(2, 1) = INFINITY;
  for (const Tensor& sink : {Tensor{}, bench.normal({2})}) {
    const auto run = [&](auto& backend) {
      const Tensor padded = bench.filled({3, 2, 153}, 7);
      const Partial partial{bench.filled({3, 2}, NAN), bench.filled({3, 2}, NAN), padded.slice(2, 1, 151)};
      const Tensor lse = bench.filled({3, 2}, NAN);
      backend.clear(partial);
      backend.merge(first, first_lse, partial);
      backend.merge(second, second_lse, partial);
      backend.finish(partial, sink, lse);
      EXPECT_EQ(*lse.at<float>(2, 1), -INFINITY);
      return std::pair{values_of(padded), part_of(values_of(lse), 0, 5)};
    };
    const auto [out, lse] = run(unsplit);
    const auto [expected, expected_lse] = run(*reference);
    EXPECT_LT(relative_error(out, expected), 2e-6);
    EXPECT_LT(relative_error(lse, expected_lse), 2e-6);
  }
}

}  // namespace
}  // namespace farspan::test
