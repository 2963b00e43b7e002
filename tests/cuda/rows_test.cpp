#include "backends/cuda/rows.h"

#include "cuda/harness.h"

namespace farspan::test {
namespace {

using CudaActivations = CudaTest;

TEST_F(CudaActivations, RmsNormMatchesTheReferenceInPlaceAndOnSlices) {
  for (const int64_t width : {1, 33, 256, 257, 1100}) {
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
