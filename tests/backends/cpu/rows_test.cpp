#include <gmock/gmock.h>

#include <bit>

#include "backends/harness.h"
#include "core/dtype.h"
#include "ops/ops.h"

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
    const Tensor x = bench.normal({3, 2, 2 * half + 3});
    const Tensor angles = bench.filled({3, 2, half}, 0);
    reference->rope_angles(bench.integers({0, 5, 100000}), bench.normal({half}), 1.25F, angles);
    for (const Rotation rotation :
         {Rotation::half_split, Rotation::interleaved, Rotation::interleaved_back}) {
      const auto run = [&](Backend& backend) {
        const Tensor rotated = bench.copy(x);
        backend.rope(rotated.slice(2, 1, 1 + 2 * half), angles, rotation);
        return values_of(rotated);
      };
      EXPECT_LT(relative_error(run(*tuned), run(*reference)), 1e-6) << half;
    }
  }
}

TEST_P(Rows, InterleavedRopeTurnsNeighboursAndTurnsThemBack) {
  Values x{1, 2, 3, 4};
  const Values angles{0, 1, 1, 0};  // a quarter turn, and none
  const auto turn = [&](Rotation rotation) {
    tuned->rope(Tensor::dense(x.data(), DType::f32, {1, 1, 4}),
                Tensor::dense(angles.data(), DType::f32, {1, 2, 2}), rotation);
    return x;
  };
  EXPECT_THAT(turn(Rotation::interleaved), ElementsAre(-2, 1, 3, 4));
  EXPECT_THAT(turn(Rotation::interleaved_back), ElementsAre(1, 2, 3, 4));
}

TEST_P(Rows, StreamsAreReadAndWrittenAsByTheReference) {
  for (const auto& [n, width] : {std::pair<int64_t, int64_t>{1, 1}, {4, 37}, {kMaxStreams, 64}}) {
    const Tensor x = bench.normal({3, width});
    const Tensor others = bench.normal({3, n, width});
    const Tensor weights = bench.normal({3, n * (n + 1)});
    const auto run = [&, n = n](Backend& backend) {
      Ops ops(backend);
      const Tensor streams = bench.copy(others);
      ops.write_streams(streams, weights.slice(1, n, n * (n + 1)).split_last(n), weights.slice(1, 0, n), x);
      const Tensor read = ops.read_streams(weights.slice(1, 0, n), streams);
      return values_of(ops.concat(streams, ops.repeat(read, n)));
    };
    EXPECT_LT(relative_error(run(*tuned), run(*reference)), 1e-6) << n;
  }
}

// The reference shares the code of the ops below, so each is set beside its formula, in double.

TEST_P(Rows, LayerNormRemovesTheMean) {
  const Values x{9, 1001, 1003, 1005, 1007};
  const Values weight{1, 2, 3, 4};
  Ops ops(*tuned);
  const Tensor out = ops.layer_norm(Tensor::dense(x.data(), DType::f32, {1, 5}).slice(1, 1, 5),
                                    Tensor::dense(weight.data(), DType::f32, {4}), bench.filled({4}, 10), 11);
  EXPECT_THAT(values_of(out), ElementsAre(9.25F, 9.5F, 10.75F, 13));  // the variance is 5
}

TEST_P(Rows, HadamardTransformsTheLongestRunsThatDivideTheRow) {
  for (const auto& [width, run] :
       {std::pair<unsigned, unsigned>{3, 1}, {6, 2}, {4, 4}, {96, 32}, {128, 128}}) {
    const Tensor x = bench.normal({2, 3, width});
    Values expected;
    for (unsigned i = 0; i < 6 * width; ++i) {
      double sum = 0;
      for (unsigned j = 0; j < run; ++j)
        sum += x.at<float>()[i / run * run + j] * (std::popcount(i & j) % 2 == 0 ? 1.0 : -1.0);
      expected.push_back(static_cast<float>(sum / std::sqrt(run)));
    }
    tuned->hadamard(x);
    EXPECT_LT(relative_error(values_of(x), expected), 1e-6) << width;
  }
}

TEST_P(Rows, RoundAsGivesWhatTheCacheWouldReadBack) {
  for (const Coding coding : {Coding{DType::e4m3, 64}, Coding{DType::e2m1x2, 32}, Coding{DType::e4m3, 100}}) {
    const Channels stored{
        bench.arena().tensor({1, 1, 1, 128 / values_per_element(coding.codes)}, coding.codes),
        bench.arena().tensor({1, 1, 1, 128 / coding.group_in(128)}, DType::e8m0)};
    for (const float size : {0.0F, 1e-30F, 1e-6F, 1.0F, 1e20F}) {
      const Tensor x = bench.normal({1, 1, 128});
      // Few bits make ties, and small values subnormal codes.
      for (int i = 0; i < 128; ++i)
        x.at<float>()[i] = std::ldexp(std::round(x.at<float>()[i] * 16), -(i % 3) * (i % 8)) * size;
      Values expected(128);
      write_channels(stored, {}, 0, x.at<float>());
      read_channels(stored, {}, 0, expected.data());
      tuned->round_as(x, coding);
      EXPECT_EQ(values_of(x), expected) << name_of(coding.codes) << ", " << size;
    }
  }
}

TEST_P(Rows, StreamWeightsFollowSinkhorn) {
  constexpr int kN = 3;
  constexpr float kEps = 1e-2F;
  const Tensor y = bench.normal({1, kN * (kN + 2)});
  const Tensor base = bench.normal({kN * (kN + 2)});
  const Tensor scales = bench.normal({3}, 0.5F, 1);
  const auto exp_of = [&](int i) {
    return std::exp(double{*scales.at<float>(std::min(i / kN, 2))} * *y.at<float>(0, i) + *base.at<float>(i));
  };
  Values expected;
  for (int i = 0; i < 2 * kN; ++i) {
    const double sigmoid = exp_of(i) / (1 + exp_of(i));
    expected.push_back(static_cast<float>(i < kN ? sigmoid + kEps : 2 * sigmoid));
  }
  double c[kN][kN];  // [from, to], as in the paper
  for (int j = 0; j < kN; ++j) {
    const int first = kN * (2 + j);
    for (int k = 0; k < kN; ++k)
      c[j][k] = exp_of(first + k) / (exp_of(first) + exp_of(first + 1) + exp_of(first + 2)) + kEps;
  }
  for (const bool by_column : {true, false, true}) {
    for (int line = 0; line < kN; ++line) {
      const auto at = [&](int i) -> double& { return by_column ? c[i][line] : c[line][i]; };
      const double sum = at(0) + at(1) + at(2) + kEps;
      for (int i = 0; i < kN; ++i) at(i) /= sum;
    }
  }
  for (int i = 0; i < kN * kN; ++i) expected.push_back(static_cast<float>(c[i % kN][i / kN]));

  Ops ops(*tuned);
  const StreamOptions options{.streams = kN, .rounds = 2, .eps = kEps};
  EXPECT_LT(relative_error(values_of(ops.stream_weights(y, base, scales, options)), expected), 1e-6);
  const Tensor for_reading =
      ops.stream_weights(y.slice(1, 0, kN), base.slice(0, 0, kN), scales.slice(0, 0, 1), options);
  EXPECT_LT(relative_error(values_of(for_reading), {expected.begin(), expected.begin() + kN}), 1e-6);
}

// Rows 0 to 5 are in pages, out of order, and rows 6 to 12 are fresh. Gates are too large for a plain exp.
TEST_P(Rows, PoolWeighsEachChannelOverItsGroup) {
  constexpr int kWidth = 70;
  for (const bool overlap : {false, true}) {
    const int64_t part = overlap ? 2 * kWidth : kWidth;
    const Tensor rows = bench.normal({13, 2 * part});
    const Tensor biases = bench.normal({4, part}, 1, 100);
    const Window window = Window::of_groups(4, overlap);
    std::vector<int32_t> ranges;
    Values expected(7 * kWidth);
    for (int32_t t = 6; t < 13; ++t) {
      ranges.insert(ranges.end(), {static_cast<int32_t>(window.first_row(t)), t + 1});
      for (int i = 0; i < kWidth && t % 4 == 3; ++i) {
        double mass = 0;
        double sum = 0;
        for (int row = t - (overlap ? 7 : 3); row <= t; ++row) {
          const int channel = overlap && row > t - 4 ? kWidth + i : i;
          const double weight =
              std::exp(double{*rows.at<float>(row, part + channel)} + *biases.at<float>(row % 4, channel));
          mass += weight;
          sum += weight * *rows.at<float>(row, channel);
        }
        expected[(t - 6) * kWidth + i] = static_cast<float>(sum / mass);
      }
    }
    const RowPages pages{.key = {bench.filled({4, 2, 1, 2 * part}, NAN)}};
    const Tensor table = bench.integers({3, 0, 2, -1, -1, -1, -1}, {1, 7});
    tuned->write_rows(pages, {bench.integers({0, 6}), table}, bench.integers({0, 1, 2, 3, 4, 5}),
                      rows.slice(0, 0, 6).split_last(2 * part), {});
    const Source earlier{pages, {bench.integers({0, 7}), table}, bench.integers(ranges, {7, 2})};
    Ops ops(*tuned);
    // A sum near 100 is rounded by up to 4e-6.
    EXPECT_LT(relative_error(values_of(ops.pool(rows.slice(0, 6, 13), earlier, biases, kWidth)), expected),
              4e-6);
  }
}

TEST_P(Rows, TheBiasAndTheGroupsChooseExpertsButDoNotWeighThem) {
  Ops ops(*tuned);
  const Values logits{30, -9, 1, 0, -1, -1};
  const Values bias{0, 0, 0, 0.25F, 0, 0.5F};
  const auto route = [&](const RouterOptions& options) {
    const Tensor row = Tensor::dense(logits.data(), DType::f32, {1, 6});
    const Tensor chosen = ops.choose_experts(row, Tensor::dense(bias.data(), DType::f32, {6}), options);
    return std::pair{std::vector(chosen.at<int32_t>(), chosen.at<int32_t>() + 2),
                     values_of(ops.routing_weights(row, chosen, options).weights)};
  };
  // The best expert's group is the worst.
  const auto grouped =
      route({.top_k = 2, .affinity = Affinity::sigmoid, .scale = 2, .groups = 3, .kept_groups = 2});
  EXPECT_THAT(grouped.first, ElementsAre(5, 3));
  EXPECT_LT(relative_error(grouped.second, {0.6995109F, 1.3004891F}), 1e-6);

  const auto plain = route({.top_k = 2, .renormalize = false, .affinity = Affinity::sqrt_softplus});
  EXPECT_THAT(plain.first, ElementsAre(0, 2));
  EXPECT_LT(relative_error(plain.second, {5.4772256F, 1.1459763F}), 1e-6);
}

TEST(Route, TiesGoToTheLowerExpert) {
  Workbench bench;
  const Values logits{0, 1, 0, 1, 1};
  const Routing routing{bench.arena().tensor({1, 2}, DType::i32), bench.filled({1, 2}, 0)};
  const auto backend = make_reference_backend();

  const Tensor row = Tensor::dense(logits.data(), DType::f32, {1, 5});
  backend->choose_experts(row, {}, {.top_k = 2}, routing.experts);
  backend->routing_weights(row, {.top_k = 2}, routing);
  EXPECT_THAT(std::span(routing.experts.at<int32_t>(), 2), ElementsAre(1, 3));
  EXPECT_THAT(values_of(routing.weights), ElementsAre(0.5F, 0.5F));

  backend->routing_weights(row, {.top_k = 2, .renormalize = false}, routing);
  EXPECT_THAT(*routing.weights.at<float>(), FloatNear(0.267683F, 1e-6F));  // e / (3e + 2)
}

TEST(Dispatch, AnAbsentInstructionSetIsRefusedByName) {
  EXPECT_THAT([] { make_cpu_backend({.instruction_set = "altivec"}); },
              testing::ThrowsMessage<std::invalid_argument>(testing::ContainsRegex("baseline.*altivec")));
}

}  // namespace
}  // namespace farspan::test
