#include "backends/cuda/linear/linear.h"

#include "backends/cuda/harness.h"
#include "backends/cuda/selected_gpu.h"
#include "backends/weight_case.h"
#include "ops/ops.h"
#include "support/random_blocks.h"

namespace farspan::test {
namespace {

class CudaLinear : public CudaTest, protected SelectedGpu {
 protected:
  using Group = std::vector<MatrixSource>;

  // A copy of dense `x`, which ends where its allocation does.
  Tensor on_gpu(const Tensor& x) {
    std::byte* data = copies_.emplace_back(x.bytes(), &gpu.memory()).data();
    gpu.upload(data, x.data, x.bytes());
    return Tensor::dense(data, x.dtype, x.shape);
  }
  Values fetch(const Tensor& x) {
    Values values(x.shape.elements());
    gpu.download(values.data(), x.data, x.bytes());
    return values;
  }

  // x is [T, matrices * inputs].
  Values product(cuda::Linear& linear, const Group& group, const Tensor& x) {
    std::vector<std::unique_ptr<Matrix>> owned;
    std::vector<const Matrix*> matrices;
    for (const MatrixSource& source : group)
      matrices.push_back(owned.emplace_back(linear.prepare(source, gpu.queue())).get());
    const Tensor out = on_gpu(bench.filled({x.shape[0], std::ssize(group), owned[0]->outputs}, NAN));
    linear.linear(on_gpu(x).split_last(owned[0]->inputs), matrices, out, Write::replace, gpu.queue());
    return fetch(out);
  }
  Values expected(const Group& group, const Tensor& x) {
    std::vector<std::unique_ptr<Matrix>> matrices;
    for (const MatrixSource& source : group) matrices.push_back(reference->prepare(source));
    Ops ops(*reference);
    return values_of(ops.linear(x.split_last(matrices[0]->inputs), matrices));
  }
  void expect_right(const Group& group, const Tensor& x) {
    const Values right = expected(group, x);
    EXPECT_LT(relative_error(product(rounding, group, x), right), kTolerance);
    EXPECT_LT(relative_error(product(exact, group, x), right), 2e-6);
  }
  void expect_same_bits(cuda::Linear& linear, const Group& group, const Tensor& x,
                        std::initializer_list<int64_t> counts) {
    const Values whole = product(linear, group, x);
    for (const int64_t count : counts) {
      const Values last = product(linear, group, x.slice(0, x.shape[0] - count, x.shape[0]));
      EXPECT_TRUE(same_bits(last, {whole.end() - std::ssize(last), whole.end()})) << count << " tokens";
    }
  }

  std::vector<GatedMlp> prepare(cuda::Linear& linear, const Mixture& mixture) {
    std::vector<GatedMlp> experts;
    for (const auto& [gate_up, down] : mixture.weights) {
      experts.push_back({linear.prepare({.parts = {gate_up}}, gpu.queue()),
                         linear.prepare({.parts = {down}}, gpu.queue()), mixture.limit});
    }
    return experts;
  }

  cuda::Linear rounding{gpu, {}};
  cuda::Linear exact{gpu, {.exact = true}};

 private:
  std::vector<Reservation> copies_;
};

TEST_F(CudaLinear, MatchesTheReferenceAtAwkwardShapes) {
  struct Case {
    int64_t tokens, inputs, outputs;
    DType dtype;
  };
  for (const auto [tokens, inputs, outputs, dtype] :
       {Case{1, 1, 3, DType::f32}, Case{5, 33, 17, DType::bf16}, Case{7, 256, 64, DType::f16},
        Case{13, 515, 130, DType::bf16}, Case{101, 64, 20, DType::f32}}) {
    SCOPED_TRACE(testing::Message() << tokens << " x " << inputs << " x " << outputs);
    expect_right(
        {{.parts = {bench.copy(bench.normal({outputs, inputs}), dtype)}, .bias = bench.normal({outputs})}},
        bench.normal({tokens, inputs}));
  }
}

TEST_F(CudaLinear, StacksPartsOfAnyFormatsAndAlignments) {
  Tensor odd = Tensor::dense(bench.arena().bytes(2 * 20 * 70 + 1) + 1, DType::bf16, {20, 70});
  narrow(bench.normal({20, 70}).at<float>(), odd.shape.elements(), DType::bf16, odd.data);
  const Weight fp8 = quantised(bench, {21, 70}, DType::e4m3);
  const Weight fp4 = quantised(bench, {21, 70}, DType::e2m1x2);
  for (const std::vector<Weight>& parts : {std::vector<Weight>{bench.normal({7, 90}).slice(1, 3, 73), odd},
                                           {fp8, quantised(bench, {9, 70}, DType::e4m3, DType::f32)},
                                           {fp4, fp4.rows(3, 12)},
                                           {fp8.rows(0, 5), bench.normal({4, 70}), fp4}}) {
    int64_t released = 0;
    const auto matrix = rounding.prepare(
        {.parts = parts, .done_with = [&](const Tensor& rows) { released += rows.shape[0]; }}, gpu.queue());
    EXPECT_EQ(released, matrix->outputs);
    expect_right({{.parts = parts}}, bench.normal({3, 70}));
  }
}

TEST_F(CudaLinear, WidensBlocksAndRowsThatAreStoredInAnotherOrder) {
  const std::vector<std::byte> bytes = random_blocks(BlockType::q4_k, 5, 512, bench.random());
  Weight blocks(BlockType::q4_k, bytes.data(), 5, 512);
  Weight floats = bench.normal({5, 512}, 0.05F);
  blocks.row_order = floats.row_order = bench.integers({0, 2, 4, 1, 3});
  expect_right({{.parts = {blocks.columns(100, 400), floats.columns(100, 400)}}}, bench.normal({3, 300}));
}

TEST_F(CudaLinear, QuantisedWeightsAndTheirSlicesMatchTheirValues) {
  for (const auto& [format, scale_format] :
       {std::pair{DType::e4m3, DType::bf16}, {DType::e4m3, DType::e8m0}, {DType::e2m1x2, DType::e8m0}}) {
    SCOPED_TRACE(name_of(format));
    const Weight all = quantised(bench, {141, 426}, format, scale_format);
    const Weight slice = all.rows(110, 140).columns(110, 400);
    expect_right({{.parts = {all}, .bias = bench.normal({141})}}, bench.normal({3, 426}));
    expect_right({{.parts = {slice}}}, bench.normal({19, 290}));
    expect_right({{.parts = {slice}, .transposed = true}}, bench.normal({2, 30}));
  }
}

TEST_F(CudaLinear, CodesStayAsSmallAsTheyAre) {
  for (const DType format : {DType::e4m3, DType::e2m1x2}) {
    const Weight weight = quantised(bench, {32, 2048}, format);
    EXPECT_LT(rounding.prepare({.parts = {weight}}, gpu.queue())->bytes, weight.bytes() * 104 / 100);
  }
}

TEST_F(CudaLinear, EveryCodeHasItsValue) {
  for (const DType format : {DType::e4m3, DType::e2m1x2}) {
    const Weight weight = quantised(bench, {2, 128}, format);
    for (int i = 0; i < weight.codes.bytes(); ++i) weight.codes.at<uint8_t>()[i] = i % 128 == 127 ? 0 : i;
    for (int i = 0; i < weight.scales.bytes(); ++i) weight.scales.at<uint8_t>()[i] = 127 - i % 4 * 7;
    const Tensor x = bench.filled({128, 128}, 0);
    for (int64_t i = 0; i < 128; ++i) *x.at<float>(i, i) = 1;
    EXPECT_EQ(product(rounding, {{.parts = {weight}}}, x), expected({{.parts = {weight}}}, x));
  }
}

TEST_F(CudaLinear, KeepsItsAccuracyBeyondTheRangeOfFloat16) {
  for (const float size : {1e-15F, 1e-4F, 1e6F, 1e15F}) {
    SCOPED_TRACE(size);
    expect_right({{.parts = {bench.normal({16, 100})}}}, bench.normal({2, 100}, size));
    expect_right({{.parts = {bench.normal({16, 100}, size)}}}, bench.normal({2, 100}));
  }
  expect_right({{.parts = {bench.normal({16, 100})}}}, bench.filled({2, 100}, 0));
}

TEST_F(CudaLinear, AnOutlierChannelDoesNotCrowdOutTheOthers) {
  const Tensor weights = bench.normal({32, 128});
  const Tensor x = bench.normal({4, 128});
  for (int64_t row = 0; row < 32; ++row) *weights.at<float>(row, 5) /= 65536;
  for (int64_t token = 0; token < 4; ++token) *x.at<float>(token, 5) *= 65536;
  expect_right({{.parts = {weights}}}, x);
}

TEST_F(CudaLinear, ANanReachesItsOwnTokenOrOutputAlone) {
  const Weight fp8 = quantised(bench, {8, 40}, DType::e4m3);
  const Weight fp4 = quantised(bench, {8, 40}, DType::e2m1x2);
  const Tensor floats = bench.normal({8, 40});
  const Tensor x = bench.normal({3, 40});
  *fp8.codes.at<uint8_t>(2, 9) = *fp4.scales.at<uint8_t>(2, 1) = 0xFF;
  *floats.at<float>(2, 9) = *x.at<float>(1, 7) = NAN;
  for (const Weight& weight : {fp8, fp4, Weight(floats)}) {
    for (cuda::Linear* linear : {&rounding, &exact}) {
      const Values out = product(*linear, {{.parts = {weight}}}, x);
      for (size_t i = 0; i < out.size(); ++i) EXPECT_EQ(std::isnan(out[i]), i / 8 == 1 || i % 8 == 2) << i;
    }
  }
}

TEST_F(CudaLinear, AnExactMatrixIsNotRounded) {
  const Group group{{.parts = {bench.normal({10, 300})}, .format = WeightFormat::float32}};
  const Tensor x = bench.normal({3, 300});
  EXPECT_LT(relative_error(product(rounding, group, x), expected(group, x)), 2e-6);
}

TEST_F(CudaLinear, AddsIntoASliceAndLeavesTheRest) {
  const MatrixSource source{.parts = {bench.normal({21, 40})}};
  const Tensor x = bench.normal({4, 100});
  const Tensor sum = bench.normal({4, 50});
  const Tensor ours = on_gpu(sum);
  const auto matrix = rounding.prepare(source, gpu.queue());
  rounding.linear(on_gpu(x).slice(1, 31, 71).split_last(40), std::array<const Matrix*, 1>{matrix.get()},
                  ours.slice(1, 5, 26).split_last(21), Write::add, gpu.queue());
  Ops(*reference).add_linear(sum.slice(1, 5, 26), x.slice(1, 31, 71), *reference->prepare(source));
  const Values values = fetch(ours);
  EXPECT_LT(relative_error(values, values_of(sum)), kTolerance);
  EXPECT_EQ(values[4], *sum.at<float>(0, 4));
  EXPECT_EQ(values[26], *sum.at<float>(0, 26));
}

TEST_F(CudaLinear, SameBitsWhicheverAlgorithmTheLibraryPrefers) {
  const Group group{{.parts = {bench.copy(bench.normal({70, 200}), DType::bf16)}}};
  expect_same_bits(rounding, group, bench.normal({300, 200}), {1, 16, 17, 100, 256});
}

TEST_F(CudaLinear, SameBitsInNarrowAndWideTiles) {
  constexpr int64_t kInputs = 17 * 128 + 2;  // so that a warp has three groups
  const Group group{{.parts = {quantised(bench, {40, kInputs}, DType::e4m3, DType::f32)}},
                    {.parts = {quantised(bench, {40, kInputs}, DType::e2m1x2)}},
                    {.parts = {bench.normal({40, kInputs})}},
                    {.parts = {bench.normal({40, kInputs})}, .format = WeightFormat::float32}};
  const Tensor x = bench.normal({18, 4 * kInputs});
  EXPECT_LT(relative_error(product(rounding, group, x), expected(group, x)), kTolerance);
  expect_same_bits(rounding, group, x, {1, 9});
}

TEST_F(CudaLinear, ManyTokensAndOutputsFillSeveralBlocks) {
  const Group group{{.parts = {quantised(bench, {270, 64}, DType::e4m3)}}};
  const Tensor x = bench.normal({70, 64});
  const Values whole = product(rounding, group, x);
  EXPECT_LT(relative_error(whole, expected(group, x)), kTolerance);
  cuda::Linear cramped(gpu, {.scratch_bytes = 30'000});
  EXPECT_TRUE(same_bits(product(cramped, group, x), whole));
}

TEST_F(CudaLinear, GatedMlpMatchesTheReferenceAndKeepsANan) {
  Mixture mixture(bench, 3);
  const Tensor x = bench.normal({9, Mixture::kWidth});
  // A limit far below the gates' spread magnifies the rounding of the input, so that is done beforehand.
  widen(bench.copy(x, DType::f16).data, DType::f16, x.shape.elements(), x.at<float>());
  *x.at<float>(0, 3) = NAN;
  for (const float limit : {INFINITY, 1.5F}) {
    mixture.limit = limit;
    for (cuda::Linear* linear : {&rounding, &exact}) {
      const std::vector<GatedMlp> mlps = prepare(*linear, mixture);
      for (size_t i = 0; i < mlps.size(); ++i) {
        const Tensor sum = bench.filled(x.shape, 1);
        const Tensor ours = on_gpu(sum);
        linear->gated_mlp(on_gpu(x), mlps[i], ours, gpu.queue());
        reference->gated_mlp(x, mixture.on(*reference)[i], sum);
        const Values values = fetch(ours);
        EXPECT_TRUE(all_nan(part_of(values, 0, Mixture::kWidth)));
        EXPECT_LT(relative_error(part_of(values, Mixture::kWidth, std::ssize(values)),
                                 values_of(sum.slice(0, 1, 9))),
                  linear == &exact ? 2e-6 : kTolerance)
            << i << ", " << limit;
      }
    }
  }
}

TEST_F(CudaLinear, ExpertsMatchTheReferenceAndIgnoreTheirCompany) {
  // Wide tiles of which some experts have two; then more experts than a warp has lanes, most of them idle.
  for (const auto& [count, tokens] : {std::pair<int64_t, int64_t>{5, 100}, {37, 4}}) {
    Mixture mixture(bench, count);
    mixture.limit = 3;
    const Tensor x = bench.normal({tokens, Mixture::kWidth});
    Ops ops(*reference);
    const Tensor logits = bench.normal({tokens, count - 1});  // the last expert gets no token
    *logits.at<float>(0, count - 2) = 9;
    const Routing routing =
        ops.routing_weights(logits, ops.choose_experts(logits, {}, {.top_k = 3}), {.top_k = 3});
    const auto run = [&](cuda::Linear& linear, int64_t begin) {
      const auto rest = [&](const Tensor& all) { return on_gpu(all.slice(0, begin, all.shape[0])); };
      const Tensor sum = rest(bench.filled(x.shape, 1));
      linear.experts(rest(x), prepare(linear, mixture), {rest(routing.experts), rest(routing.weights)}, sum,
                     gpu.queue());
      return fetch(sum);
    };
    const Tensor right = bench.filled(x.shape, 1);
    reference->experts(x, mixture.on(*reference), routing, right);
    const Values whole = run(rounding, 0);
    EXPECT_LT(relative_error(whole, values_of(right)), kTolerance);
    EXPECT_LT(relative_error(run(exact, 0), values_of(right)), 2e-6);
    cuda::Linear cramped(gpu, {.scratch_bytes = 1});
    EXPECT_TRUE(same_bits(run(cramped, tokens - 2), {whole.end() - 2 * Mixture::kWidth, whole.end()}));

    // The experts are split as over two ranks.
    const Tensor sum = on_gpu(bench.filled(x.shape, 1));
    const auto mlps = prepare(exact, mixture);
    for (const Interval own : {Interval{0, 2}, Interval{2, count}}) {
      exact.experts(on_gpu(x), std::span(mlps).subspan(own.begin, own.size()),
                    {on_gpu(routing.experts), on_gpu(routing.weights), own.begin}, sum, gpu.queue());
    }
    EXPECT_LT(relative_error(fetch(sum), values_of(right)), 2e-6);
  }
}

}  // namespace
}  // namespace farspan::test
