#pragma once

#include "backends/cuda/runtime/queue.h"
#include "backends/cuda/simulator.h"
#include "backends/harness.h"

namespace farspan::test {

// Each test has an order of lanes of its own, and no load of a matrix may meet a bank conflict.
class CudaTest : public testing::Test {
 protected:
  // The tolerance of the CPU's 16-bit arithmetic. Merely rounding an exact result to bfloat16 costs 1.7e-3.
  static constexpr double kTolerance = 6e-4;

  void SetUp() override {
    const std::string_view name = testing::UnitTest::GetInstance()->current_test_info()->name();
    cuda::simulator::seed(static_cast<uint32_t>(std::hash<std::string_view>()(name)));
  }
  void TearDown() override { EXPECT_EQ(cuda::simulator::counts().bank_conflicts, conflicts_); }

  Workbench bench;
  const std::unique_ptr<Backend> reference = make_reference_backend();

 private:
  int64_t conflicts_ = cuda::simulator::counts().bank_conflicts;
};

// The kernels that `work` launches.
template <class Work>
int64_t launches_of(const Work& work) {
  const int64_t before = cuda::simulator::counts().launches;
  work();
  return cuda::simulator::counts().launches - before;
}

inline Values part_of(const Values& all, int64_t begin, int64_t end) {
  return {all.begin() + begin, all.begin() + end};
}

inline bool all_nan(const Values& values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

}  // namespace farspan::test
