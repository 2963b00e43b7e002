#include "backends/cuda/rows/router.h"

#include <gmock/gmock.h>

#include "backends/cuda/harness.h"
#include "backends/cuda/same_bytes.h"

namespace farspan::test {
namespace {

constexpr std::array kAffinities{Affinity::softmax, Affinity::sigmoid, Affinity::sqrt_softplus};

class CudaRouter : public CudaTest {
 protected:
  // Steps of 1/4 make many exact ties, and leave none that a last bit of an exponential would decide.
  Tensor coarse(const Shape& shape) {
    const Tensor x = bench.normal(shape);
    for (float& value : std::span(x.at<float>(), shape.elements())) value = std::round(value * 4) / 4;
    return x;
  }

  Tensor expect_same_choice(const Tensor& logits, const Tensor& bias, const RouterOptions& options) {
    const Tensor chosen = marked(bench, {logits.shape[0], options.top_k + 1}, DType::i32);
    const Tensor expected = marked(bench, chosen.shape, DType::i32);
    cuda::choose_experts(logits, bias, options, chosen.slice(1, 0, options.top_k), nullptr);
    reference->choose_experts(logits, bias, options, expected.slice(1, 0, options.top_k));
    EXPECT_TRUE(same_bytes(chosen, expected)) << logits.shape.str() << " in " << options.groups;
    return expected.slice(1, 0, options.top_k);
  }

  void expect_same_weights(const Tensor& logits, const Tensor& chosen, const RouterOptions& options) {
    const Tensor weights = bench.filled(chosen.shape, NAN);
    const Tensor expected = bench.copy(weights);
    cuda::routing_weights(logits, options, {chosen, weights}, nullptr);
    reference->routing_weights(logits, options, {chosen, expected});
    EXPECT_LT(relative_error(values_of(weights), values_of(expected)), 1e-6) << logits.shape.str();
  }
};

TEST_F(CudaRouter, ChoosesAndWeighsAsTheReferenceAmongTies) {
  for (const Affinity affinity : kAffinities) {
    for (const auto& [experts, k] : {std::array{1, 1}, {5, 5}, {70, 40}, {256, 8}, {1025, 6}, {16384, 2}}) {
      const Tensor logits = coarse({2, experts + 1}).slice(1, 1, experts + 1);
      RouterOptions options{.top_k = k, .affinity = affinity, .scale = 2.5F};
      expect_same_choice(logits, {}, options);
      const Tensor chosen = expect_same_choice(logits, bench.normal({experts}), options);
      for (const bool renormalize : {false, true}) {
        options.renormalize = renormalize;
        expect_same_weights(logits, chosen, options);
      }
    }
  }
}

TEST_F(CudaRouter, KeepsTheBestGroups) {
  // The last takes more experts than its groups have.
  for (const auto& [experts, groups, kept, k] :
       {std::array{256, 8, 4, 8}, {6, 3, 2, 2}, {120, 40, 7, 20}, {2048, 16, 2, 4}, {12, 4, 1, 5}}) {
    RouterOptions options{.top_k = k, .groups = groups, .kept_groups = kept};
    expect_same_choice(coarse({4, experts}), {}, options);
    options.affinity = Affinity::sigmoid;
    expect_same_choice(coarse({4, experts}), bench.normal({experts}), options);
  }
}

TEST_F(CudaRouter, FarLogitsNeitherOverflowNorVanish) {
  const Tensor chosen = bench.integers({3, 0, 7}, {1, 3});
  for (const Affinity affinity : kAffinities) {
    for (const float mean : {-30.0F, 30.0F, 300.0F}) {
      expect_same_weights(bench.normal({1, 9}, 1, mean), chosen,
                          {.top_k = 3, .renormalize = false, .affinity = affinity});
    }
  }
  expect_same_weights(bench.normal({1, 9}, 1, -120), chosen,
                      {.top_k = 3, .renormalize = false, .affinity = Affinity::sqrt_softplus});
  // A bias may choose experts far below the best.
  const Tensor logits = bench.normal({1, 9});
  *logits.at<float>(0, 1) = 200;
  expect_same_weights(logits, chosen, {.top_k = 3});
}

TEST_F(CudaRouter, ExpertsStayDistinctAmongScoresThatAreNotFinite) {
  for (const float score : {NAN, -NAN, INFINITY, -INFINITY}) {
    expect_same_choice(bench.filled({1, 40}, score), {}, {.top_k = 35});
    expect_same_choice(bench.filled({1, 40}, score), {}, {.top_k = 5, .groups = 4, .kept_groups = 2});
  }
  const Tensor logits = bench.normal({1, 40});
  *logits.at<float>(0, 37) = -NAN;
  const Routing routing{marked(bench, {1, 2}, DType::i32), bench.filled({1, 2}, 0)};
  cuda::choose_experts(logits, {}, {.top_k = 2}, routing.experts, nullptr);
  cuda::routing_weights(logits, {.top_k = 2}, routing, nullptr);
  EXPECT_EQ(*routing.experts.at<int32_t>(), 37);
  EXPECT_TRUE(all_nan(values_of(routing.weights)));
}

TEST_F(CudaRouter, StatesItsLimits) {
  const Tensor chosen = marked(bench, {1, 1}, DType::i32);
  const auto choose = [&](int64_t experts, int64_t groups) {
    return [=, this] {
      cuda::choose_experts(bench.filled({1, experts}, 0), {}, {.top_k = 1, .groups = groups}, chosen,
                           nullptr);
    };
  };
  using testing::HasSubstr, testing::ThrowsMessage;
  EXPECT_THAT(choose(16385, 1), ThrowsMessage<std::invalid_argument>(HasSubstr("16384 experts")));
  EXPECT_THAT(choose(2048, 1024), ThrowsMessage<std::invalid_argument>(HasSubstr("512 groups")));
  EXPECT_THAT(choose(4, 4), ThrowsMessage<std::invalid_argument>(HasSubstr("two each")));
}

}  // namespace
}  // namespace farspan::test
