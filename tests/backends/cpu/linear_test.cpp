#include <atomic>
#include <limits>

#include "backends/cpu/elders.h"
#include "backends/weight_case.h"
#include "ops/ops.h"

namespace farspan::test {
namespace {

FARSPAN_SUITE_OVER(Linear, cpu_variants_of_all_formats);
FARSPAN_KERNEL_SUITE(WideLinear);  // in 16 and 32 bits alone

WeightFormat variant_format() { return KernelTest::GetParam().weights; }

Values product(Backend& backend, const MatrixSource& source, const Tensor& x,
               WeightFormat of_floats = variant_format()) {
  const auto matrix = prepare(backend, source, of_floats);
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

// Each count of rows leaves another partial tile. A row with a single channel reaches its format's peak.
TEST_P(Linear, HasTheBitsOfAnInstructionSetThatRoundsAlike) {
  const CpuOptions other = with_elder(GetParam().options);
  if (other.instruction_set == GetParam().options.instruction_set) GTEST_SKIP();
  const auto elder = make_cpu_backend(other);
  for (const int64_t rows : {1, 2, 6, 7, 8, 9, 10, 11, 100}) {
    const int64_t inputs = 250 + 3 * rows;
    const Tensor weights = bench.normal({70, inputs});
    const Tensor x = bench.normal({rows, inputs});
    for (const Tensor& row : {weights[0], weights[1], x[0]}) std::fill_n(row.at<float>(), inputs, 0.0F);
    *weights.at<float>(0, 5) = *x.at<float>(0, 5) = 3;
    *weights.at<float>(1, 5) = -3;
    EXPECT_TRUE(same_bits(product(*tuned, {{weights}}, x), product(*elder, {{weights}}, x))) << rows;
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
    Ops(backend).add_linear(sum.slice(1, 5, 26), x, *prepare(backend, source, variant_format()));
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

// A row times itself meets the bound of Cauchy-Schwarz. Those with few channels are flat once rotated.
TEST_P(Linear, AlignedOperandsDoNotOverflow) {
  for (const int64_t used : {1, 2, 3, 16, 128}) {
    const Tensor rows = bench.normal({40, 128});
    for (int64_t row = 0; row < 40; ++row) {
      for (int64_t i = used; i < 128; ++i) *rows.at<float>(row, (i + 3 * row) % 128) = 0;
    }
    const Values out = product(*tuned, {.parts = {rows}}, rows);
    const Values expected = product(*reference, {.parts = {rows}}, rows);
    for (int64_t row = 0; row < 40; ++row)
      EXPECT_NEAR(out[41 * row] / expected[41 * row], 1, tolerance()) << used << ", " << row;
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

TEST_P(Linear, AChannelsScaleMayMoveBetweenInputAndWeights) {
  for (const bool transposed : {false, true}) {
    for (const float factor : {0x1p10F, 0x1p-10F}) {
      const Tensor weights = transposed ? bench.normal({128, 80}) : bench.normal({80, 128});
      const Tensor x = bench.normal({4, 128});
      for (int64_t i = 0; i < 80; ++i)
        *(transposed ? weights.at<float>(5, i) : weights.at<float>(i, 5)) /= factor;
      for (int64_t row = 0; row < 4; ++row) *x.at<float>(row, 5) *= factor;
      const MatrixSource source{.parts = {weights}, .transposed = transposed};
      EXPECT_LT(relative_error(product(*tuned, source, x), product(*reference, source, x)), tolerance());
    }
  }
}

TEST_P(Linear, AMatrixThatTwelveBitsWouldHurtTakesSixteen) {
  const Tensor ordinary = bench.normal({200, 512});
  const Tensor spiky = bench.copy(ordinary);
  *spiky.at<float>(150, 300) = 4000;
  const Tensor x = bench.normal({4, 512});
  constexpr WeightFormat kTwelve = WeightFormat::bits12;
  CpuOptions options = GetParam().options;
  options.arithmetic = Arithmetic::fixed16;
  const auto packed = make_cpu_backend(options);
  options.packing = Packing::at_each_use;
  const auto unpacked = make_cpu_backend(options);
  const auto in_sixteen = [&](const Tensor& weights) {
    return product(*unpacked, {{weights}}, x, WeightFormat::bits16);
  };
  for (Backend* backend : {packed.get(), unpacked.get()}) {
    EXPECT_TRUE(same_bits(product(*backend, {{spiky}}, x, kTwelve), in_sixteen(spiky)));
    EXPECT_FALSE(same_bits(product(*backend, {{ordinary}}, x, kTwelve), in_sixteen(ordinary)));
  }
  EXPECT_GT(prepare(*packed, {{spiky}}, kTwelve)->bytes,
            prepare(*packed, {{ordinary}}, kTwelve)->bytes * 5 / 4);
}

TEST_P(Linear, AnExactMatrixIsNotRounded) {
  const MatrixSource source{.parts = {bench.normal({10, 300})}};
  const Tensor x = bench.normal({3, 300});
  EXPECT_LT(relative_error(product(*tuned, source, x, WeightFormat::float32), product(*reference, source, x)),
            2e-6);
}

TEST_P(Linear, SameBitsWhateverTheRowsThreadsOrPacking) {
  const MatrixSource source{.parts = {bench.copy(bench.normal({70, 300}), DType::bf16)},
                            .bias = bench.normal({70})};
  const Tensor x = bench.normal({200, 300});
  const Values whole = product(*tuned, source, x);
  EXPECT_TRUE(same_bits(product(*with_threads(1), source, x), whole));
  EXPECT_TRUE(same_bits(product(*with_threads(5), source, x), whole));

  CpuOptions unpacked = GetParam().options;
  unpacked.packing = Packing::at_each_use;
  EXPECT_TRUE(same_bits(product(*make_cpu_backend(unpacked), source, x), whole));

  // One thread takes whole panels, and many take single strips and few rows.
  for (const int threads : {1, 16}) {
    const auto backend = with_threads(threads);
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 40}) {
      EXPECT_TRUE(same_bits(product(*backend, source, x.slice(0, 11, 11 + rows)),
                            {whole.begin() + 11 * 70, whole.begin() + (11 + rows) * 70}));
    }
  }
}

TEST_P(Linear, OneLongRowThatThreadsShareHasTheBitsOfSeveral) {
  constexpr int64_t kInputs = 2600;
  const Norm norm{bench.normal({kInputs}), 1e-6F};
  const auto matrix = tuned->prepare({.parts = {bench.normal({16, kInputs})}, .format = GetParam().weights});
  const Tensor x = bench.normal({2, kInputs});
  Ops ops(*tuned);
  EXPECT_TRUE(
      same_bits(values_of(ops.normed_linear(x.slice(0, 0, 1), norm, *matrix)),
                values_of(ops.linear(ops.rms_norm(x, norm.weight, norm.eps), *matrix).slice(0, 0, 1))));
}

// Crossed products add an input to a weight in int16. Here every such sum with a row's one input is extreme.
TEST_P(Linear, PeaksGiveTheSameBitsInOneRowAndInMany) {
  const Tensor weights = bench.filled({2, 24}, 0.7F);
  std::fill_n(weights.at<float>(1), 24, -0.7F);
  const Tensor x = bench.filled({48, 24}, 0);
  for (int64_t row = 0; row < 48; ++row) *x.at<float>(row, row / 2) = row % 2 == 0 ? 3 : -3;
  const Values whole = product(*tuned, {.parts = {weights}}, x);
  for (int64_t row = 0; row < 48; ++row) {
    EXPECT_TRUE(same_bits(product(*tuned, {.parts = {weights}}, x.slice(0, row, row + 1)),
                          {whole[2 * row], whole[2 * row + 1]}))
        << row;
  }
}

TEST_P(Linear, PackingReportsEachRowOnce) {
  std::atomic<int64_t> rows = 0;
  tuned->prepare({.parts = {bench.normal({70, 8}), bench.normal({61, 8})},
                  .format = variant_format(),
                  .done_with = [&](const Tensor& part) { rows += part.shape[0]; }});
  EXPECT_EQ(rows, 131);
}

// Returns a matrix's values, found without Weight::read.
Tensor dequantised(Workbench& bench, const Weight& weight) {
  const bool fp8 = weight.codes.dtype == DType::e4m3;
  const Tensor out = bench.filled({weight.outputs(), weight.inputs()}, 0);
  widen(weight.codes.data, weight.codes.dtype, out.shape.elements(), out.at<float>());
  for (int64_t row = 0; row < out.shape[0]; ++row) {
    for (int64_t column = 0; column < out.shape[1]; ++column) {
      float scale = 0;
      widen(weight.scales.address(fp8 ? row / 128 : row, column / (fp8 ? 128 : 32)), weight.scales.dtype, 1,
            &scale);
      *out.at<float>(row, column) *= scale;
    }
  }
  return out;
}

// Up to 4 rows meet the codes in place, and more meet them packed.
void expect_same_bits_by_rows(Backend& backend, const MatrixSource& source, const Tensor& x) {
  const Values whole = product(backend, source, x);
  for (int64_t rows = 1; rows <= 5; ++rows) {
    const Values last = product(backend, source, x.slice(0, x.shape[0] - rows, x.shape[0]));
    EXPECT_TRUE(same_bits(last, {whole.end() - std::ssize(last), whole.end()})) << rows << " rows";
  }
}

TEST_P(WideLinear, QuantisedWeightsAndTheirSlicesMatchTheirValues) {
  struct Slice {
    int64_t top, bottom, left, right;
  };
  for (const auto& [format, scale_format] : {std::pair{DType::e4m3, DType::f32},
                                             {DType::e4m3, DType::bf16},
                                             {DType::e4m3, DType::e8m0},
                                             {DType::e2m1x2, DType::e8m0}}) {
    const Weight all = quantised(bench, {141, 426}, format, scale_format);
    const Tensor values = dequantised(bench, all);
    for (const auto [top, bottom, left, right] : {Slice{0, 141, 0, 426}, Slice{123, 134, 0, 256},
                                                  Slice{130, 131, 128, 162}, Slice{100, 140, 110, 400}}) {
      for (const bool transposed : {false, true}) {
        SCOPED_TRACE(testing::Message()
                     << name_of(format) << " from " << top << ", " << left << ", " << transposed);
        const MatrixSource source{.parts = {all.rows(top, bottom).columns(left, right)},
                                  .transposed = transposed};
        const MatrixSource twin{.parts = {values.slice(0, top, bottom).slice(1, left, right)},
                                .transposed = transposed};
        const Tensor x = bench.normal({7, transposed ? bottom - top : right - left});
        const Values expected = product(*reference, twin, x);
        EXPECT_TRUE(same_bits(product(*reference, source, x), expected));
        EXPECT_LT(relative_error(product(*tuned, source, x), expected), tolerance());
        if (!transposed) expect_same_bits_by_rows(*tuned, source, x);
      }
    }
  }
}

TEST_P(WideLinear, StacksQuantisedPartsWithAnyOthers) {
  const Weight fp8 = quantised(bench, {21, 300}, DType::e4m3);
  const Weight fp4 = quantised(bench, {21, 300}, DType::e2m1x2);
  const Tensor x = bench.normal({200, 300});
  for (const std::vector<Weight>& parts : {std::vector{fp8, quantised(bench, {9, 300}, DType::e4m3)},
                                           {fp4, fp4.rows(3, 12)},
                                           {fp8.rows(0, 5), bench.normal({4, 300}), fp4}}) {
    const MatrixSource source{.parts = parts, .bias = bench.normal({30})};
    const Values out = product(*tuned, source, x);
    EXPECT_LT(relative_error(out, product(*reference, source, x)), tolerance());
    EXPECT_TRUE(same_bits(product(*with_threads(1), source, x), out));
    expect_same_bits_by_rows(*tuned, source, x);
  }
}

TEST_P(WideLinear, TheCodeForNanReachesItsOwnOutputAlone) {
  const Weight weight = quantised(bench, {21, 300}, DType::e4m3);
  *weight.codes.at<uint8_t>(17, 299) = 0xFF;
  for (const int64_t rows : {1, 9}) {
    const Values out = product(*tuned, {{weight}}, bench.normal({rows, 300}));
    for (size_t i = 0; i < out.size(); ++i) EXPECT_EQ(std::isnan(out[i]), i % 21 == 17) << i;
  }
}

TEST_P(WideLinear, TheLargestCodesDoNotOverflow) {
  for (const auto& [format, largest] : {std::pair{DType::e4m3, 448.0F}, {DType::e2m1x2, 6.0F}}) {
    for (const int64_t inputs : {2, 126, 128, 256, 4096}) {
      for (const float sign : {1.0F, -1.0F}) {
        const Weight weight = quantised(bench, {2, inputs}, format);
        narrow(bench.filled({2, inputs}, sign * largest).at<float>(), 2 * inputs, format, weight.codes.data);
        std::memset(weight.scales.data, 120, weight.scales.bytes());  // 2^-7
        const Tensor x = bench.filled({6, inputs}, 5);
        const float exact = sign * largest * 5 / 128 * static_cast<float>(inputs);
        EXPECT_NEAR(product(*tuned, {.parts = {weight}}, x)[1] / exact, 1, tolerance()) << inputs;
        expect_same_bits_by_rows(*tuned, {.parts = {weight}}, x);
      }
    }
  }
}

// The kernels take scales in runs of 32 groups, and round the codes of a block whose scale is far below its
// group's largest.
TEST_P(WideLinear, LongRowsAndScalesFarApartGiveTheSameBitsInFewRowsAndInMany) {
  for (const DType format : {DType::e4m3, DType::e2m1x2}) {
    for (const int spread : {8, 9, 20}) {
      const Weight weight = quantised(bench, {6, 8192 + 300}, format);
      std::generate_n(weight.scales.at<uint8_t>(), weight.scales.shape.elements(),
                      [&] { return static_cast<uint8_t>(120 - bench.random()() % spread); });
      const Tensor x = bench.normal({6, weight.inputs()});
      EXPECT_LT(relative_error(product(*tuned, {{weight}}, x), product(*reference, {{weight}}, x)),
                tolerance())
          << name_of(format) << ", " << spread;
      expect_same_bits_by_rows(*tuned, {{weight}}, x);
    }
  }
}

// Few rows meet FP4 codes as two bytes of each input, whose products are summed in int16. Here the inputs are
// nearly equal, so their low bytes take every extreme together.
TEST_P(WideLinear, TheBytesOfInputsDoNotOverflow) {
  const Weight weight = quantised(bench, {2, 256}, DType::e2m1x2);
  std::memset(weight.codes.address(0), 0x77, 128);  // 6
  std::memset(weight.codes.address(1), 0xFF, 128);  // -6
  const Tensor x = bench.filled({600, 256}, 0);
  for (int64_t row = 0; row < x.shape[0]; ++row) {
    std::fill_n(x.at<float>(row), 32, static_cast<float>(row - 300));
    *x.at<float>(row, 255) = 30700;  // so an input is its own int16
  }
  const Values whole = product(*tuned, {{weight}}, x);
  for (int64_t row = 0; row < x.shape[0]; ++row) {
    EXPECT_TRUE(same_bits(product(*tuned, {{weight}}, x.slice(0, row, row + 1)),
                          {whole[2 * row], whole[2 * row + 1]}))
        << row;
  }
}

// Fixed point keeps FP8 codes to 1/16, and FP4 codes to 1/256 of the largest scale among 256 channels.
TEST_P(WideLinear, EveryCodeHasItsValue) {
  for (const DType format : {DType::e4m3, DType::e2m1x2}) {
    const bool fp8 = format == DType::e4m3;
    const Weight weight = quantised(bench, {1, fp8 ? 256 : 512}, format);
    for (int i = 0; i < 256; ++i) *weight.codes.at<uint8_t>(0, i) = fp8 && i % 128 == 127 ? 0 : i;  // no NaN
    for (int i = 0; i < weight.scales.shape[1]; ++i)
      *weight.scales.at<uint8_t>(0, i) = 127 - (fp8 ? 0 : i % 8 * (1 + i / 8 * 2));
    const Tensor x = bench.filled({weight.inputs(), weight.inputs()}, 0);
    for (int64_t i = 0; i < x.shape[0]; ++i) *x.at<float>(i, i) = 1;
    const Values out = product(*tuned, {.parts = {weight}}, x);
    const Values values = values_of(dequantised(bench, weight));
    const double half_step = !rounds() ? 0 : fp8 ? 1.0 / 32 : 1.0 / 512;
    for (size_t i = 0; i < out.size(); ++i)
      EXPECT_NEAR(out[i], values[i], half_step + 1e-6 * std::abs(values[i])) << i;
    for (int64_t i = 0; i < x.shape[0]; ++i)
      EXPECT_EQ(product(*tuned, {.parts = {weight}}, x.slice(0, i, i + 1))[0], out[i]) << i;
  }
}

TEST_P(Linear, ATransposedMatrixIsItsTranspose) {
  const Tensor weights = bench.normal({70, 300});
  const Tensor turned = bench.filled({300, 70}, 0);
  for (int64_t i = 0; i < 70 * 300; ++i) *turned.at<float>(i % 300, i / 300) = weights.at<float>()[i];
  const Tensor x = bench.normal({5, 300});
  const MatrixSource source{.parts = {turned}, .transposed = true};
  EXPECT_TRUE(same_bits(product(*tuned, source, x), product(*tuned, {.parts = {weights}}, x)));
  EXPECT_LT(relative_error(product(*reference, source, x), product(*reference, {.parts = {weights}}, x)),
            1e-7);
}

TEST_P(Linear, EachGroupHasItsOwnMatrix) {
  const std::vector<Weight> weights{bench.normal({9, 130}), quantised(bench, {9, 130}, DType::e4m3),
                                    quantised(bench, {9, 130}, DType::e2m1x2)};
  std::vector<std::unique_ptr<Matrix>> matrices;
  for (const Weight& weight : weights) matrices.push_back(prepare(*tuned, {{weight}}, variant_format()));
  Ops ops(*tuned);
  for (const int64_t rows : {1, 4, 600}) {
    const Tensor x = bench.normal({rows, 3, 140});
    const Tensor out = ops.linear(x.slice(2, 0, 130), matrices);
    for (int64_t group = 0; group < 3; ++group) {
      Values own;
      for (int64_t t = 0; t < rows; ++t)
        own.insert(own.end(), out.at<float>(t, group), out.at<float>(t, group, 9));
      const Tensor input = x.join_last().slice(1, 140 * group, 140 * group + 130);
      EXPECT_TRUE(same_bits(own, product(*tuned, {.parts = {weights[group]}}, input)))
          << rows << ", " << group;
    }
  }
}

TEST_P(WideLinear, ALimitClampsTheGateFromAboveAndUpFromBothSides) {
  const Tensor identity = bench.filled({2, 2}, 0);
  *identity.at<float>(0, 0) = *identity.at<float>(1, 1) = 1;
  for (Backend* backend : {tuned.get(), reference.get()}) {
    const GatedMlp mlp{backend->prepare({.parts = {identity}}),
                       backend->prepare({.parts = {bench.filled({1, 1}, 1)}}), 2};
    for (const auto& [gate, up, expected] : {std::array{1.0F, 1.5F, 1.096588F},
                                             {5, 1, 1.761594F},
                                             {-3, 1, -0.142278F},
                                             {1, 7, 1.462117F},
                                             {1, -7, -1.462117F}}) {
      const Values x{gate, up};
      const Tensor sum = bench.filled({1, 1}, 0);
      backend->gated_mlp(Tensor::dense(x.data(), DType::f32, {1, 2}), mlp, sum);
      EXPECT_NEAR(*sum.at<float>() / expected, 1, 3e-6 + tolerance()) << gate << ", " << up;
    }
  }
}

TEST_P(Linear, GatedMlpMatchesTheReference) {
  Mixture mixture(bench, 1);
  if (variant_format() == WeightFormat::bits12) {  // these are meant for bfloat16
    auto& [gate_up, down] = mixture.weights[0];
    for (Weight* weight : {&gate_up, &down}) *weight = bench.copy(weight->codes, DType::bf16);
  }
  const Tensor x = bench.normal({9, Mixture::kWidth});
  const auto run = [&](Backend& backend) {
    const Tensor sum = bench.filled(x.shape, 1);
    backend.gated_mlp(x, mixture.on(backend, variant_format())[0], sum);
    return values_of(sum);
  };
  EXPECT_LT(relative_error(run(*tuned), run(*reference)), tolerance());
}

TEST_P(Linear, ExpertsMatchTheReferenceAndIgnoreTheirCompany) {
  Mixture mixture(bench, 6);
  mixture.limit = 3;
  const Tensor x = bench.normal({20, Mixture::kWidth});
  Ops ops(*reference);
  const Tensor logits = bench.normal({20, 5});  // the last expert gets no token
  const Routing routing =
      ops.routing_weights(logits, ops.choose_experts(logits, {}, {.top_k = 3}), {.top_k = 3});
  const auto run = [&](Backend& backend, int64_t begin, int64_t end) {
    const Tensor sum = bench.filled({end - begin, Mixture::kWidth}, 1);
    backend.experts(x.slice(0, begin, end), mixture.on(backend, variant_format()),
                    {routing.experts.slice(0, begin, end), routing.weights.slice(0, begin, end)}, sum);
    return values_of(sum);
  };
  const Values whole = run(*tuned, 0, 20);
  EXPECT_LT(relative_error(whole, run(*reference, 0, 20)), tolerance());
  EXPECT_TRUE(same_bits(run(*tuned, 19, 20), {whole.end() - Mixture::kWidth, whole.end()}));

  // A shared expert joins their jobs, with weights of its own or without.
  const auto prepared = mixture.on(*tuned, variant_format());
  const std::span shared = std::span(prepared).last(1);
  const Routing gated{bench.integers(std::vector<int32_t>(20), {20, 1}), bench.normal({20, 1})};
  for (const Routing& own : {gated, Routing{}}) {
    const Tensor apart = bench.filled(x.shape, 1);
    tuned->experts(x, prepared, routing, apart);
    own.experts ? tuned->experts(x, shared, own, apart) : tuned->gated_mlp(x, shared[0], apart);
    const Tensor joined = bench.filled(x.shape, 1);
    Ops(*tuned).add_experts(joined, x, prepared, routing, shared.data(), own);
    EXPECT_TRUE(same_bits(values_of(joined), values_of(apart)));
  }

  // Two ranks would each add some of the experts.
  for (Backend* backend : {&*tuned, &*reference}) {
    const Tensor sum = bench.filled(x.shape, 1);
    const auto mlps = mixture.on(*backend, variant_format());
    backend->experts(x, std::span(mlps).first(2), routing, sum);
    backend->experts(x, std::span(mlps).subspan(2), {routing.experts, routing.weights, 2}, sum);
    EXPECT_LT(relative_error(values_of(sum), whole), tolerance());
  }
}

}  // namespace
}  // namespace farspan::test
