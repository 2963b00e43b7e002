#include <gmock/gmock.h>

#include "backends/harness.h"

namespace farspan::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;

FARSPAN_KERNEL_SUITE(Rows);

TEST_P(Rows, RmsNormMatchesTheReference) {
  for (const int64_t width : {1, 7, 64, 130}) {
    const Tensor x = bench.normal({3, 4 * width}, 5).slice(1, width, 3 * width).split_last(width);
    const Tensor weight = bench.normal({width});
    const auto run = [&](Backend& backend) {
      const Tensor out = bench.filled(x.shape, 0);
      backend.rms_norm(x, weight, 1e-2F, out);
      return values_of(out);
    };
    EXPECT_LT(relative_error(run(*tuned), run(*reference)), 1e-6) << width;
  }
}

TEST_P(Rows, RopeMatchesTheReference) {
  for (const int64_t half : {1, 6, 32, 40}) {
    const Tensor x = bench.normal({3, 2, 2 * half});
    const Tensor angles = bench.filled({3, 2, half}, 0);
    reference->rope_angles(bench.integers({0, 5, 100000}), bench.normal({half}), 1.25F, angles);
    const auto run = [&](Backend& backend) {
      const Tensor rotated = bench.copy(x);
      backend.rope(rotated, angles, Rotation::half_split);
      return values_of(rotated);
    };
    EXPECT_LT(relative_error(run(*tuned), run(*reference)), 1e-6) << half;
  }
}

TEST(Route, TiesGoToTheLowerExpert) {
  Workbench bench;
  const Values logits{0, 1, 0, 1, 1};
  const Routing routing{bench.arena().tensor({1, 2}, DType::i32), bench.filled({1, 2}, 0)};
  const auto backend = make_reference_backend();

  const Tensor row = Tensor::dense(logits.data(), DType::f32, {1, 5});
  backend->choose_experts(row, {}, {.top_k = 2}, routing.experts);
  backend->weigh_experts(row, {.top_k = 2}, routing);
  EXPECT_THAT(std::span(routing.experts.at<int32_t>(), 2), ElementsAre(1, 3));
  EXPECT_THAT(values_of(routing.weights), ElementsAre(0.5F, 0.5F));

  backend->weigh_experts(row, {.top_k = 2, .renormalize = false}, routing);
  EXPECT_THAT(*routing.weights.at<float>(), FloatNear(0.267683F, 1e-6F));  // e / (3e + 2)
}

TEST(Dispatch, AnAbsentInstructionSetIsRefusedByName) {
  EXPECT_THAT([] { make_cpu_backend({.instruction_set = "altivec"}); },
              testing::ThrowsMessage<std::invalid_argument>(testing::ContainsRegex("baseline.*altivec")));
}

}  // namespace
}  // namespace farspan::test
