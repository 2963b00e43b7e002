#include <atomic>
#include <limits>

#include "backends/harness.h"
#include "ops/ops.h"

namespace farspan::test {
namespace {

FARSPAN_KERNEL_SUITE(Linear);

Values product(Backend& backend, const MatrixSource& source, const Tensor& x) {
  const auto matrix = backend.prepare(source);
  Values out(x.shape[0] * matrix->outputs, std::numeric_limits<float>::quiet_NaN());
  backend.linear(x.split_last(x.shape[1]), std::array<const Matrix*, 1>{matrix.get()},
                 Tensor::dense(out.data(), DType::f32, {x.shape[0], 1, matrix->outputs}), Write::replace);
  return out;
}

TEST_P(Linear, MatchesTheReferenceAtAwkwardShapes) {
  struct Case {
    int64_t rows, inputs, outputs;
    DType dtype;
  };
  for (const auto [rows, inputs, outputs, dtype] :
       {Case{1, 1, 1, DType::f32}, Case{5, 33, 17, DType::bf16}, Case{7, 256, 64, DType::f16},
        Case{13, 515, 130, DType::bf16}, Case{101, 64, 65, DType::f32}, Case{600, 9, 3, DType::f16}}) {
    const MatrixSource source{.parts = {bench.copy(bench.normal({outputs, inputs}), dtype)},
                              .bias = bench.normal({outputs})};
    const Tensor x = bench.normal({rows, inputs});
    EXPECT_LT(relative_error(product(*tuned, source, x), product(*reference, source, x)), tolerance())
        << rows << " x " << inputs << " x " << outputs;
  }
}

TEST_P(Linear, StacksPartsOfDifferentFormatsAtAnyAlignment) {
  Tensor odd = Tensor::dense(bench.arena().bytes(2 * 20 * 70 + 1) + 1, DType::bf16, {20, 70});
  narrow(bench.normal({20, 70}).at<float>(), odd.shape.elements(), DType::bf16, odd.data);
  const MatrixSource source{
      .parts = {bench.normal({7, 70}), odd, bench.copy(bench.normal({50, 70}), DType::f16)}};
  const Tensor x = bench.normal({3, 70});
  EXPECT_LT(relative_error(product(*tuned, source, x), product(*reference, source, x)), tolerance());
}

TEST_P(Linear, AddsIntoASliceAndLeavesTheRest) {
  const MatrixSource source{.parts = {bench.normal({21, 40})}};
  const Tensor x = bench.normal({4, 100}).slice(1, 30, 70);
  const Tensor start = bench.normal({4, 50});
  const auto run = [&](Backend& backend) {
    const Tensor sum = bench.copy(start);
    Ops(backend).add_linear(sum.slice(1, 5, 26), x, *backend.prepare(source));
    return values_of(sum);
  };
  const Values sum = run(*tuned);
  EXPECT_LT(relative_error(sum, run(*reference)), tolerance());
  EXPECT_EQ(sum[4], *start.at<float>(0, 4));
  EXPECT_EQ(sum[26], *start.at<float>(0, 26));
}

TEST_P(Linear, EqualInputsAndWeightsDoNotOverflow) {
  for (const int64_t inputs : {1, 2, 255, 256, 4096}) {
    for (const float sign : {1.0F, -1.0F}) {
      const Values out =
          product(*tuned, {.parts = {bench.filled({2, inputs}, 3)}}, bench.filled({1, inputs}, sign * 5));
      EXPECT_NEAR(out[1] / static_cast<float>(inputs), sign * 15, 15 * tolerance()) << inputs;
    }
  }
}

TEST_P(Linear, KeepsItsAccuracyAtEveryMagnitude) {
  for (const float size : {0.0F, 1e-12F, 1e-4F, 1e6F, 1e15F}) {
    const MatrixSource source{.parts = {bench.normal({16, 300})}};
    const Tensor x = size == 0 ? bench.filled({2, 300}, 0) : bench.normal({2, 300}, size);
    EXPECT_LT(relative_error(product(*tuned, source, x), product(*reference, source, x)), tolerance())
        << size;
  }
}

TEST_P(Linear, ANanReachesItsOwnRowAlone) {
  const MatrixSource source{.parts = {bench.normal({8, 40})}};
  const Tensor x = bench.normal({3, 40});
  const Values clean = product(*tuned, source, x);
  *x.at<float>(1, 7) = std::numeric_limits<float>::quiet_NaN();
  const Values out = product(*tuned, source, x);
  for (size_t i = 0; i < out.size(); ++i)
    EXPECT_TRUE(i / 8 == 1 ? std::isnan(out[i]) : out[i] == clean[i]) << i;
}

TEST_P(Linear, BalancingUndoesAnOutlierChannel) {
  const Tensor weights = bench.normal({32, 128});
  const Tensor x = bench.normal({4, 128});
  const Values plain = product(*tuned, {.parts = {weights}}, x);
  const Tensor balance = bench.filled({128}, 1);
  *balance.at<float>(5) = 1024;
  for (int64_t row = 0; row < 32; ++row) *weights.at<float>(row, 5) /= 1024;
  for (int64_t row = 0; row < 4; ++row) *x.at<float>(row, 5) *= 1024;
  EXPECT_TRUE(same_bits(product(*tuned, {.parts = {weights}, .input_balance = balance}, x), plain));
}

TEST_P(Linear, AnExactMatrixIsNotRounded) {
  const MatrixSource source{.parts = {bench.normal({10, 300})}, .exact = true};
  const Tensor x = bench.normal({3, 300});
  EXPECT_LT(relative_error(product(*tuned, source, x), product(*reference, source, x)), 2e-6);
}

TEST_P(Linear, SameBitsWhateverTheRowsThreadsOrPacking) {
  const MatrixSource source{.parts = {bench.copy(bench.normal({70, 300}), DType::bf16)},
                            .bias = bench.normal({70})};
  const Tensor x = bench.normal({200, 300});
  const Values whole = product(*tuned, source, x);
  EXPECT_TRUE(same_bits(product(*with_threads(1), source, x), whole));
  EXPECT_TRUE(same_bits(product(*with_threads(5), source, x), whole));

  CpuOptions unpacked = GetParam();
  unpacked.packing = Packing::at_each_use;
  EXPECT_TRUE(same_bits(product(*make_cpu_backend(unpacked), source, x), whole));

  for (int64_t rows = 1; rows <= 7; ++rows) {
    EXPECT_TRUE(same_bits(product(*tuned, source, x.slice(0, 11, 11 + rows)),
                          {whole.begin() + 11 * 70, whole.begin() + (11 + rows) * 70}));
  }
}

TEST_P(Linear, PackingReportsEachRowOnce) {
  std::atomic<int64_t> rows = 0;
  tuned->prepare({.parts = {bench.normal({70, 8}), bench.normal({61, 8})},
                  .done_with = [&](const Tensor& part) { rows += part.shape[0]; }});
  EXPECT_EQ(rows, 131);
}

struct Mixture {
  static constexpr int64_t kWidth = 48;
  static constexpr int64_t kHidden = 70;

  Mixture(Workbench& bench, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      weights.push_back({bench.normal({2 * kHidden, kWidth}, 0.2F), bench.normal({kWidth, kHidden})});
    }
  }
  std::vector<GatedMlp> on(Backend& backend) const {
    std::vector<GatedMlp> experts;
    for (const auto& [gate_up, down] : weights) {
      experts.push_back({backend.prepare({.parts = {gate_up}}), backend.prepare({.parts = {down}})});
    }
    return experts;
  }

  std::vector<std::pair<Tensor, Tensor>> weights;
};

TEST_P(Linear, GatedMlpMatchesTheReference) {
  const Mixture mixture(bench, 1);
  const Tensor x = bench.normal({9, Mixture::kWidth});
  const auto run = [&](Backend& backend) {
    const Tensor sum = bench.filled(x.shape, 1);
    backend.gated_mlp(x, mixture.on(backend)[0], sum);
    return values_of(sum);
  };
  EXPECT_LT(relative_error(run(*tuned), run(*reference)), tolerance());
}

TEST_P(Linear, ExpertsMatchTheReferenceAndIgnoreTheirCompany) {
  const Mixture mixture(bench, 6);
  const Tensor x = bench.normal({20, Mixture::kWidth});
  Ops ops(*reference);
  const Tensor logits = bench.normal({20, 5});  // the last expert gets no token
  const Routing routing =
      ops.weigh_experts(logits, ops.choose_experts(logits, {}, {.top_k = 3}), {.top_k = 3});
  const auto run = [&](Backend& backend, int64_t begin, int64_t end) {
    const Tensor sum = bench.filled({end - begin, Mixture::kWidth}, 1);
    backend.experts(x.slice(0, begin, end), mixture.on(backend),
                    {routing.experts.slice(0, begin, end), routing.weights.slice(0, begin, end)}, sum);
    return values_of(sum);
  };
  const Values whole = run(*tuned, 0, 20);
  EXPECT_LT(relative_error(whole, run(*reference, 0, 20)), tolerance());
  EXPECT_TRUE(same_bits(run(*tuned, 19, 20), {whole.end() - Mixture::kWidth, whole.end()}));
}

}  // namespace
}  // namespace farspan::test
