// Sums over ranks, on a device. NCCL itself has no stand-in.

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/harness.h"
#include "ops/host_copy.h"
#include "ops/ops.h"

namespace farspan::test {
namespace {

// Each of the other ranks sends what this one does.
class Echo final : public Exchange {
 public:
  static constexpr int64_t kRanks = 9;

  explicit Echo(Device& device) : device_(device) {}

  Sharding sharding() const override { return {0, kRanks}; }
  void all_gather(const float* own, float* all, int64_t count) override {
    for (int64_t rank = own == all ? 1 : 0; rank < kRanks; ++rank)
      device_.copy(all + rank * count, own, count * int64_t{sizeof(float)});
  }
  void all_to_all(const float* from, float* to, int64_t count) override { all_gather(from, to, count); }

 private:
  Device& device_;
};

using CudaExchange = CudaTest;

TEST_F(CudaExchange, SumsWholeAndBySlices) {
  constexpr int64_t kWidth = 18 * Echo::kRanks;
  const auto backend = make_cuda_backend({});
  Device& device = *backend->device();
  Echo echo(device);
  Ops ops(*backend, &echo);
  for (const int64_t tokens : {1, 63}) {
    const Tensor x = bench.normal({tokens, kWidth});
    Values expected = values_of(x);
    const size_t period = expected.size() / (sums_by_slices(tokens, kWidth, Echo::kRanks) ? Echo::kRanks : 1);
    EXPECT_EQ(period<expected.size(), tokens> 1);
    for (size_t i = 0; i < expected.size(); ++i) expected[i] = Echo::kRanks * x.at<float>()[i % period];
    device.enter([&] {
      const Tensor sum = ops.repeat(device.constant(x), 1).join_last();
      ops.sum_over_ranks(sum);
      EXPECT_LT(relative_error(values_of(*HostCopy(&device, sum)), expected), 2e-6);
    });
  }
}

}  // namespace
}  // namespace farspan::test
