#include "backends/cuda/rows/mixing.h"

#include <gmock/gmock.h>

#include <numeric>

#include "backends/cuda/harness.h"

namespace farspan::test {
namespace {

using CudaMixing = CudaTest;

TEST_F(CudaMixing, StreamWeightsMatchTheReference) {
  for (const StreamOptions options : {StreamOptions{1, 2, 1e-2F},
                                      {3, 0, 1e-2F},
                                      {3, 3, 0},
                                      {4, 20, 1e-6F},
                                      {5, 1, 1e-2F},
                                      {16, 3, 1e-2F}}) {
    const int64_t n = options.streams;
    for (const int64_t width : {n, n * (n + 2)}) {
      const Tensor y = bench.normal({3, width + 1}).slice(1, 1, width + 1);
      // In the square, too large for a plain exponential.
      const Tensor base = bench.normal({width});
      for (int64_t j = 2 * n; j < width; ++j) *base.at<float>(j) += 100;
      const Tensor scales = bench.normal({width == n ? 1 : 3}, 0.5F, 1);
      const Tensor out = bench.filled({3, width + 1}, 0);
      const Tensor expected = bench.copy(out);
      cuda::stream_weights(y, base, scales, options, out.slice(1, 0, width), nullptr);
      reference->stream_weights(y, base, scales, options, expected.slice(1, 0, width));
      EXPECT_LT(relative_error(values_of(out), values_of(expected)), 1e-6) << n << ", " << width;
    }
  }
}

TEST_F(CudaMixing, MixMatchesTheReferenceInPlaceToo) {
  for (const auto& [outputs, inputs] : {std::array<int64_t, 2>{1, 4}, {4, 1}, {4, 4}, {7, 3}, {16, 16}}) {
    for (const auto& [begin, end] : {std::array{0, 520}, {4, 12}, {1, 38}}) {
      for (const Write write : {Write::replace, Write::add}) {
        const Tensor weights = bench.normal({2, outputs, inputs + 1}).slice(2, 1, inputs + 1);
        const Tensor out = bench.normal({2, outputs, 520});
        const Tensor x = outputs == inputs ? out : bench.normal({2, inputs, 520});
        const Tensor expected = bench.copy(out);
        reference->mix(weights, x.slice(2, begin, end), expected.slice(2, begin, end), write);
        cuda::mix(weights, x.slice(2, begin, end), out.slice(2, begin, end), write, nullptr);
        EXPECT_LT(relative_error(values_of(out), values_of(expected)), 1e-6) << outputs << ", " << begin;
      }
    }
  }
}

TEST_F(CudaMixing, MixGivesTheSameBitsAtAnyAlignment) {
  const Tensor weights = bench.normal({2, 4, 4});
  const Tensor x = bench.normal({2, 4, 16});
  const Tensor whole = bench.copy(x);
  cuda::mix(weights, whole, whole, Write::add, nullptr);
  for (const Tensor& part : {x.slice(2, 0, 5), x.slice(2, 5, 16)})
    cuda::mix(weights, part, part, Write::add, nullptr);
  EXPECT_TRUE(same_bits(values_of(x), values_of(whole)));

  const Tensor many = bench.normal({1, 17, 17});
  EXPECT_THAT([&] { cuda::mix(many, many, many, Write::add, nullptr); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("16 streams")));
}

// Two sequences, with an empty one between them, and a token of none. The first starts at row 0; the second
// has most of two groups in pages.
TEST_F(CudaMixing, PoolMatchesTheReference) {
  for (const auto& [ratio, halves, width] : {std::array{4, 1, 70}, {4, 2, 130}, {128, 1, 9}, {128, 2, 9}}) {
    const int64_t half = int64_t{halves} * width;
    const Window window = Window::of_groups(ratio, halves == 2);
    const int32_t first_tokens = ratio + 1;
    const int32_t tokens = first_tokens + 8;
    std::vector<int32_t> ranges;
    for (int32_t t = 0; t < tokens; ++t) {
      const int32_t position = t < first_tokens ? t : 3 * ratio - 3 + (t - first_tokens);
      ranges.insert(ranges.end(), {static_cast<int32_t>(window.first_row(position)), position + 1});
    }
    ranges.insert(ranges.end(), {0, ratio});
    std::vector<int32_t> table(3 * ratio, 1 << 30);
    std::iota(table.rbegin(), table.rbegin() + ratio, 0);

    const Source earlier{
        RowPages{.key = {bench.normal({ratio, 3, 1, 2 * half})}},
        {bench.integers({0, first_tokens, first_tokens, tokens}), bench.integers(table, {3, ratio})},
        bench.integers(ranges, {tokens + 1, 2})};
    const Tensor fresh = bench.normal({tokens + 1, 2 * half + 1}).slice(1, 1, 2 * half + 1);
    *fresh.at<float>(0, 2 * half - 1) = -INFINITY;
    // Too large for a plain exponential.
    const Tensor biases = bench.normal({ratio, half}, 1, 100);
    const Tensor out = bench.filled({tokens + 1, width}, NAN);
    const Tensor expected = bench.filled(out.shape, 0);
    cuda::pool(fresh, earlier, biases, out, nullptr);
    reference->pool(fresh, earlier, biases, expected.slice(0, 0, tokens));
    EXPECT_LT(relative_error(values_of(out), values_of(expected)), 1e-6) << ratio << ", " << halves;
  }
}

}  // namespace
}  // namespace farspan::test
