#include "backends/cuda/rows/rows.h"

#include <gmock/gmock.h>

#include "backends/cuda/harness.h"
#include "backends/cuda/same_bytes.h"
#include "core/dtype.h"

namespace farspan::test {
namespace {

using CudaActivations = CudaTest;

constexpr std::array kFloatFormats{DType::f32, DType::f16, DType::bf16};

TEST_F(CudaActivations, TakeRowsReadsAnyFormatAtAnyAddress) {
  const Tensor ids = bench.integers({4, 0, 4, 2, 1});
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16, DType::i32}) {
    for (const auto& [width, offset] :
         {std::pair<int64_t, int64_t>{1, 0}, {8, 0}, {8, 1}, {8, 4}, {131, 0}, {520, 0}}) {
      const Tensor table =
          Tensor::dense(bench.arena().bytes(5 * width * 4 + offset) + offset, dtype, {5, width});
      if (dtype == DType::i32) {
        // As floats these are signalling NaNs.
        for (int32_t i = 0, bits = 0x7F800001; i < 5 * width; ++i, ++bits)
          std::memcpy(table.address(0, i), &bits, 4);
      } else {
        narrow(bench.normal(table.shape).at<float>(), 5 * width, dtype, table.data);
      }
      const Tensor out = marked(bench, {5, width + 4}, dtype == DType::i32 ? dtype : DType::f32);
      const Tensor expected = marked(bench, out.shape, out.dtype);
      cuda::take_rows(table, ids, out.slice(1, 0, width), nullptr);
      reference->take_rows(table, ids, expected.slice(1, 0, width));
      EXPECT_TRUE(same_bytes(out, expected)) << name_of(dtype) << ", " << width << " at " << offset;
    }
  }
}

TEST_F(CudaActivations, ConvertRoundsAsTheHostOnAnySlice) {
  const Tensor wide = bench.normal({3, 5, 24}, 100);
  std::ranges::copy(Values{INFINITY, 65520, 65519, 1e-7F, -0.0F, 1 + 0x1p-11F, 1 + 0x1p-8F},
                    wide.at<float>(1, 1, 4));
  for (const DType from : kFloatFormats) {
    for (const DType to : kFloatFormats) {
      // A widened NaN's bits are the machine's own.
      *wide.at<float>(2, 2, 5) = to == DType::f32 ? 0 : -NAN;
      for (const auto& [begin, width, out_begin] :
           {std::array{4, 12, 8}, {1, 12, 8}, {4, 12, 2}, {4, 7, 8}}) {
        const Tensor x = bench.copy(wide, from).slice(2, begin, begin + width);
        const Tensor out = marked(bench, wide.shape, to);
        const Tensor expected = marked(bench, wide.shape, to);
        cuda::convert(x, out.slice(2, out_begin, out_begin + width), nullptr);
        reference->convert(x, expected.slice(2, out_begin, out_begin + width));
        EXPECT_TRUE(same_bytes(out, expected)) << name_of(from) << " to " << name_of(to) << ", " << begin;
      }
    }
  }
}

TEST_F(CudaActivations, MarksTheTokensThatAreNotFiniteOnce) {
  const Tensor x = bench.normal({5, 3, 200});
  *x.at<float>(1, 2, 149) = NAN;
  *x.at<float>(2, 0, 150) = NAN;  // outside the slice
  *x.at<float>(3, 0, 0) = *x.at<float>(3, 1, 7) = *x.at<float>(4, 1, 7) = -INFINITY;
  const Tensor marks = bench.integers({0, 0, 0, 0, 2});
  cuda::mark_non_finite(x.slice(2, 0, 150), 7, marks, nullptr);
  EXPECT_TRUE(same_bytes(marks, bench.integers({0, 7, 0, 7, 2})));
}

TEST_F(CudaActivations, ConvertRepeatsAndTransposes) {
  const Tensor x = bench.normal({2, 24});
  for (const Shape& strides : {Shape{24, 0, 1}, Shape{24, 5, 1}, Shape{0, 1, 3}, Shape{1, 4, 0}}) {
    const Tensor view{x.data, x.dtype, {2, 3, 8}, strides};
    const Tensor out = bench.filled(view.shape, NAN);
    cuda::convert(view, out, nullptr);
    for (int i = 0; i < 48; ++i)
      ASSERT_EQ(out.at<float>()[i], *view.at<float>(i / 24, i / 8 % 3, i % 8)) << strides.str();
  }
}

TEST_F(CudaActivations, EmptyRowsLaunchNothingAndOddOnesAreRefused) {
  const Tensor none = bench.filled({1, 2, 8}, 0).slice(0, 0, 0);
  const Tensor flat = none.join_last();
  EXPECT_EQ(launches_of([&] {
              cuda::take_rows(bench.normal({2, 16}), bench.integers({0}).slice(0, 0, 0), flat, nullptr);
              cuda::convert(none, none, nullptr);
              cuda::layer_norm(flat, bench.normal({16}), bench.normal({16}), 1, flat, nullptr);
              cuda::hadamard(none, nullptr);
              cuda::round_as(none, {}, nullptr);
            }),
            0);
  const auto convert = [&](DType dtype, const Shape& shape) {
    return [=] {
      cuda::convert({none.data, dtype, shape, {0, 0, 1}}, {none.data, DType::f32, shape, {0, 0, 1}}, nullptr);
    };
  };
  using testing::HasSubstr, testing::ThrowsMessage;
  EXPECT_THAT(convert(DType::i32, {1, 1, 8}),
              ThrowsMessage<std::invalid_argument>(HasSubstr("int32 to float32")));
  EXPECT_THAT(convert(DType::f32, {1 << 20, 1 << 20, 8}),
              ThrowsMessage<std::invalid_argument>(HasSubstr("2^30 rows")));
  EXPECT_THAT(convert(DType::f32, {1, 1, 1 << 25}), ThrowsMessage<std::invalid_argument>(HasSubstr("2^22")));
}

TEST_F(CudaActivations, LayerNormKeepsASmallSpreadBesideALargeMean) {
  for (const int64_t width : {1, 33, 128, 300, 4200}) {
    const Tensor x = bench.normal({2, width + 3}, 1, 1000).slice(1, 1, width + 1);
    const Tensor weight = bench.normal({width});
    const Tensor bias = bench.normal({width});
    const Tensor out = bench.filled({2, width}, NAN);
    const Tensor expected = bench.copy(out);
    cuda::layer_norm(x, weight, bias, 1e-2F, out, nullptr);
    reference->layer_norm(x, weight, bias, 1e-2F, expected);
    EXPECT_LT(relative_error(values_of(out), values_of(expected)), 1e-6) << width;
  }
}

TEST_F(CudaActivations, HadamardGivesTheHostsBits) {
  for (const int64_t width : {3, 6, 96, 64, 128, 192, 256, 1536, 1 << 15}) {
    const Tensor x = bench.normal({width < 1000 ? 3 : 1, width < 2000 ? 3 : 1, width + 2});
    const Tensor expected = bench.copy(x);
    cuda::hadamard(x.slice(2, 1, width + 1), nullptr);
    reference->hadamard(expected.slice(2, 1, width + 1));
    EXPECT_TRUE(same_bytes(x, expected)) << width;
  }
}

TEST_F(CudaActivations, RoundAsGivesTheHostsBits) {
  for (const Coding coding :
       {Coding{DType::e4m3, 64}, {DType::e2m1x2, 32}, {DType::e4m3, 100}, {DType::e2m1x2, 6}}) {
    const Tensor x = hard_to_round(bench, {5, 3, 194});
    const Tensor expected = bench.copy(x);
    cuda::round_as(x.slice(2, 1, 193), coding, nullptr);
    reference->round_as(expected.slice(2, 1, 193), coding);
    EXPECT_TRUE(same_bytes(x, expected)) << name_of(coding.codes) << ", " << coding.group;
  }
  for (const float non_finite : {NAN, INFINITY}) {
    const Tensor x = bench.filled({1, 1, 64}, 1);
    x.at<float>()[45] = non_finite;
    cuda::round_as(x, {DType::e4m3, 32}, nullptr);
    EXPECT_EQ(part_of(values_of(x), 0, 32), Values(32, 1));
    EXPECT_TRUE(all_nan(part_of(values_of(x), 32, 64)));
  }
}

TEST_F(CudaActivations, RmsNormMatchesTheReferenceInPlaceAndOnSlices) {
  for (const int64_t width : {1, 33, 256, 257, 1100, 4200}) {
    for (const Tensor& weight : {Tensor{}, bench.normal({width})}) {
      const Tensor padded = bench.normal({3, 2, width + 3}, 0.01F);
      const Tensor expected = bench.copy(padded);
      const Tensor x = padded.slice(2, 1, width + 1);
      reference->rms_norm(x, weight, 1e-5F, expected.slice(2, 1, width + 1));
      cuda::rms_norm(x, weight, 1e-5F, x, nullptr);
      EXPECT_LT(relative_error(values_of(padded), values_of(expected)), 2e-6) << width;
    }
  }
}

TEST_F(CudaActivations, RopeMatchesTheReferenceAtFarPositions) {
  const Tensor positions = bench.integers({0, 7, 131071, 1 << 30});
  const Tensor frequencies = bench.normal({70});
  const Tensor angles = bench.filled({4, 2, 70}, NAN);
  const Tensor expected_angles = bench.copy(angles);
  cuda::rope_angles(positions, frequencies, 1.25F, angles, nullptr);
  reference->rope_angles(positions, frequencies, 1.25F, expected_angles);
  EXPECT_LT(relative_error(values_of(angles), values_of(expected_angles)), 2e-6);

  for (const Rotation rotation : {Rotation::half_split, Rotation::interleaved, Rotation::interleaved_back}) {
    const Tensor x = bench.normal({4, 5, 150});
    const Tensor expected = bench.copy(x);
    cuda::rope(x.slice(2, 10, 150), angles, rotation, nullptr);
    reference->rope(expected.slice(2, 10, 150), angles, rotation);
    EXPECT_LT(relative_error(values_of(x), values_of(expected)), 2e-6);
  }
}

}  // namespace
}  // namespace farspan::test
