// Products with weights that are stored in blocks.

#include <sys/mman.h>
#include <unistd.h>

#include <limits>
#include <list>
#include <numeric>

#include "backends/cpu/elders.h"
#include "backends/weight_case.h"
#include "core/finally.h"
#include "formats/used_blocks.h"
#include "ops/ops.h"
#include "support/random_blocks.h"

namespace farspan::test {
namespace {

constexpr std::array kBothActivations{Activations::bits8, Activations::bits16};

class Blocks : public KernelTest {
 protected:
  // Rounding normal values to 8 bits by groups of 32 costs 5.4e-3, and 6.9e-3 if their pairs are bounded.
  static double tolerance(Activations activations) {
    return !rounds() ? 2e-6 : activations == Activations::bits8 ? 9e-3 : 4e-5;
  }

  // The blocks begin at an odd address.
  Weight blocks(BlockType type, int64_t outputs, int64_t inputs) {
    std::vector<std::byte>& bytes =
        memory_.emplace_back(random_blocks(type, outputs, inputs, bench.random()));
    bytes.insert(bytes.begin(), std::byte{});
    bytes.shrink_to_fit();
    return {type, bytes.data() + 1, outputs, inputs};
  }
  Tensor shuffled(int64_t count) {
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, bench.random());
    return bench.integers(order);
  }
  // One value in 50 is large, so that some groups are refined.
  Tensor with_outliers(const Shape& shape) {
    const Tensor x = bench.normal(shape);
    for (int64_t i = 0; i < shape.elements() / 50; ++i)
      x.at<float>()[bench.random()() % shape.elements()] *= 8;
    return x;
  }

  static Values times(Backend& backend, const MatrixSource& source, const Tensor& x) {
    const auto matrix = backend.prepare(source);
    Values out(x.shape[0] * matrix->outputs, std::numeric_limits<float>::quiet_NaN());
    backend.linear(x.split_last(x.shape[1]), std::array<const Matrix*, 1>{matrix.get()},
                   Tensor::dense(out.data(), DType::f32, {x.shape[0], 1, matrix->outputs}), Write::replace);
    return out;
  }
  void expect_the_reference(MatrixSource source, const Tensor& x) {
    const Values expected = times(*reference, source, x);
    for (const Activations activations : kBothActivations) {
      source.activations = activations;
      EXPECT_LT(relative_error(times(*tuned, source, x), expected), tolerance(activations));
    }
  }

 private:
  std::list<std::vector<std::byte>> memory_;
};

INSTANTIATE_TEST_SUITE_P(Cpu, Blocks, testing::ValuesIn(cpu_variants()), variant_name);

// Small blocks leave a partial slice.
int64_t awkward_inputs(const BlockInfo& block) {
  return kSliceColumns + (block.columns < 128 ? 3 : 1) * block.columns;
}

TEST_P(Blocks, EveryTypeMatchesTheReference) {
  for (const BlockInfo& block : kBlockTypes) {
    SCOPED_TRACE(block.name);
    Weight weight = blocks(block.type, 83, awkward_inputs(block));
    weight.factor = 0.3F;
    expect_the_reference({.parts = {weight}, .bias = bench.normal({83}, 0.1F)},
                         bench.normal({7, weight.inputs()}));
    expect_the_reference({.parts = {blocks(block.type, 65, block.columns)}},
                         bench.normal({40, block.columns}));
  }
}

TEST_P(Blocks, ARowHasTheSameBitsAloneAndAmongOthers) {
  for (const BlockInfo& block : kBlockTypes) {
    const Tensor x = with_outliers({15, awkward_inputs(block)});
    for (const Activations activations : kBothActivations) {
      const MatrixSource source{.parts = {blocks(block.type, 20, x.shape[1])}, .activations = activations};
      Values in_parts;
      for (const auto [begin, end] : {Interval{0, 1}, {1, 2}, {2, 4}, {4, 7}, {7, 15}})
        std::ranges::copy(times(*tuned, source, x.slice(0, begin, end)), std::back_inserter(in_parts));
      EXPECT_TRUE(same_bits(in_parts, times(*tuned, source, x))) << block.name;
    }
  }
}

TEST_P(Blocks, HaveTheSameBitsOnAnyThreadsAndOnInstructionSetsThatRoundAlike) {
  CpuOptions other = with_elder(GetParam().options);
  other.threads = 5;
  const auto backend = make_cpu_backend(other);
  for (const BlockInfo& block : kBlockTypes) {
    const Tensor x = with_outliers({block.type == BlockType::q4_k ? 700 : 3, awkward_inputs(block)});
    for (const Activations activations : kBothActivations) {
      const MatrixSource source{.parts = {blocks(block.type, 70, x.shape[1])}, .activations = activations};
      EXPECT_TRUE(same_bits(times(*backend, source, x), times(*tuned, source, x))) << block.name;
    }
  }
}

// These inputs round to the largest bytes that they may, alone or in pairs, and so give the largest sums.
TEST_P(Blocks, TheLargestCodesOverflowNoSum) {
  for (const BlockInfo& block : kBlockTypes) {
    for (const int code : {0x00, 0x77, 0x80, 0xFF}) {
      std::vector<std::byte> bytes(block_bytes(block.type, kSliceColumns), static_cast<std::byte>(code));
      for (size_t at = 0; at < bytes.size(); at += block.bytes)
        set_block_scale(block.type, &bytes[at], 1e-3F, 0.5F);
      const MatrixSource source{.parts = {Weight(block.type, bytes.data(), 1, kSliceColumns)},
                                .activations = Activations::bits8};
      for (const auto& [even, odd] : {std::pair(-3.0F, -3.0F), {3, 3}, {3, 0}, {3, -3}}) {
        const Tensor x = bench.filled({1, kSliceColumns}, even);
        for (int64_t i = 1; i < kSliceColumns; i += 2) x.at<float>()[i] = odd;
        const float expected = times(*reference, source, x)[0];
        EXPECT_NEAR(times(*tuned, source, x)[0], expected, 1e-4 + 1e-2 * std::fabs(expected))
            << block.name << " " << code;
      }
    }
  }
}

TEST_P(Blocks, AnOutlierLeavesItsNeighboursTheirBits) {
  for (const BlockType type : {BlockType::q4_k, BlockType::q6_k, BlockType::iq4_xs, BlockType::iq3_s}) {
    const MatrixSource source{.parts = {blocks(type, 64, 1024)}};
    const Tensor x = bench.normal({5, 1024});
    const Tensor outliers = bench.filled({5, 1024}, 0);
    for (int64_t t = 0; t < 5; ++t) {
      for (int64_t channel = 3; channel < 1024; channel += t < 2 ? 500 : 64)
        *outliers.at<float>(t, channel) = *x.at<float>(t, channel) = 200;
    }
    // The error is measured against what the other channels give.
    Values actual = times(*tuned, source, x);
    Values expected = times(*reference, source, x);
    const Values of_outliers = times(*reference, source, outliers);
    for (size_t i = 0; i < actual.size(); ++i) {
      actual[i] -= of_outliers[i];
      expected[i] -= of_outliers[i];
    }
    EXPECT_LT(relative_error(actual, expected), 9e-3) << block_info(type).name;
  }
}

TEST_P(Blocks, EveryScaleOfNvfp4IsTheDecoders) {
  std::vector<std::byte> bytes = random_blocks(BlockType::nvfp4, 256, 64, bench.random());
  for (int row = 0; row < 256; ++row)
    std::fill_n(&bytes[row * block_info(BlockType::nvfp4).bytes], 4, static_cast<std::byte>(row));
  const MatrixSource source{.parts = {Weight(BlockType::nvfp4, bytes.data(), 256, 64)}};
  const Tensor x = bench.filled({1, 64}, 0);
  for (int64_t group = 0; group < 4; ++group) x.at<float>()[17 * group] = 1;
  const Values actual = times(*tuned, source, x);
  const Values expected = times(*reference, source, x);
  for (int row = 0; row < 256; ++row)
    EXPECT_NEAR(actual[row], expected[row], 1e-5 * std::exp2(row % 128 / 8 - 4)) << row;
}

TEST_P(Blocks, OnlyQ8TakesSixteenBitsByDefault) {
  const Tensor x = bench.normal({2, 256});
  for (const BlockInfo& block : kBlockTypes) {
    const Weight weight = blocks(block.type, 16, 256);
    const Activations expected = block.type == BlockType::q8_0 ? Activations::bits16 : Activations::bits8;
    EXPECT_TRUE(same_bits(times(*tuned, {.parts = {weight}}, x),
                          times(*tuned, {.parts = {weight}, .activations = expected}, x)))
        << block.name;
  }
}

TEST_P(Blocks, StackWithOtherTypesAndWithFloats) {
  const MatrixSource source{.parts = {blocks(BlockType::q4_k, 70, 512), blocks(BlockType::q4_k, 16, 512),
                                      blocks(BlockType::q6_k, 33, 512), bench.normal({3, 512}, 0.001F),
                                      blocks(BlockType::q4_0, 5, 512)},
                            .bias = bench.normal({127}, 0.1F)};
  expect_the_reference(source, bench.normal({5, 512}));
}

TEST_P(Blocks, AreCutAnywhere) {
  for (const BlockType type : {BlockType::q5_k, BlockType::q5_0, BlockType::iq2_xs}) {
    const Weight whole = blocks(type, 100, 1024);
    for (const auto [begin, end] : {Interval{256, 768}, {300, 301}, {70, 1000}}) {
      const Weight part = whole.rows(9, 90).columns(begin, end);
      const Tensor padded = bench.filled({3, 1024}, 0);
      const Tensor x = padded.slice(1, begin, end);
      for (int64_t t = 0; t < 3; ++t)
        std::copy_n(bench.normal({end - begin}).at<float>(), end - begin, x.at<float>(t));
      expect_the_reference({.parts = {part}}, x);
      EXPECT_EQ(times(*reference, {.parts = {part}}, x),
                times(*reference, {.parts = {whole.rows(9, 90)}}, padded));
    }
  }
}

TEST_P(Blocks, RowsAndColumnsMayBeStoredInAnotherOrder) {
  Weight weight = blocks(BlockType::q4_k, 150, 512);
  weight.row_order = shuffled(150);
  Weight other = weight;
  weight.column_order = shuffled(512);
  other.column_order = shuffled(512);
  for (const int64_t rows : {1, 5}) {
    expect_the_reference({.parts = {weight, other}, .bias = bench.normal({300}, 0.1F)},
                         bench.normal({rows, 512}));
    expect_the_reference({.parts = {weight.rows(10, 100).columns(100, 400)}}, bench.normal({rows, 300}));
  }
}

TEST_P(Blocks, APartialProductHasTheBitsOfTheWholeAndSkipsWhatItCan) {
  constexpr int64_t kOutputs = 330;
  const std::array<Interval, 4> wanted{{{3, 5}, {9, 70}, {192, 256}, {329, 330}}};
  const Weight in_order = blocks(BlockType::q6_k, kOutputs, 256);
  Weight reordered = in_order;
  reordered.row_order = shuffled(kOutputs);
  const std::vector<std::pair<MatrixSource, bool>> cases{
      {{.parts = {in_order}}, true},
      {{.parts = {bench.normal({kOutputs, 256})}}, true},
      {{.parts = {reordered}}, false},
      {{.parts = {in_order.rows(0, 10), in_order.rows(10, kOutputs)}}, false}};
  for (const auto& [source, must_skip] : cases) {
    for (const int64_t rows : {1, 9}) {
      const Tensor x = bench.normal({rows, 256});
      const Values whole = times(*tuned, source, x);
      const Tensor out = bench.filled({rows, kOutputs}, 7);
      tuned->partial_linear(x.split_last(256), tuned->prepare(source).get(), wanted,
                            out.split_last(kOutputs));
      for (int64_t row = 0; row < rows; ++row) {
        for (const auto [begin, end] : wanted)
          EXPECT_TRUE(
              std::equal(out.at<float>(row, begin), out.at<float>(row, end), &whole[row * kOutputs + begin]));
        EXPECT_TRUE(!must_skip || (*out.at<float>(row, 128) == 7 && *out.at<float>(row, 319) == 7));
      }
    }
  }
}

TEST_P(Blocks, WholeHeadsMayBeStoredInAnotherOrder) {
  std::vector<int32_t> order;
  for (const int32_t head : {0, 4, 1, 5, 2, 6, 3, 7}) {
    for (int32_t channel = 0; channel < 128; ++channel) order.push_back(head * 128 + channel);
  }
  Weight weight = blocks(BlockType::q4_k, 1024, 1024);
  weight.row_order = weight.column_order = bench.integers(order);
  const Weight half = weight.rows(256, 512).columns(512, 1024);
  const Weight used = without_unused_blocks(half);
  EXPECT_EQ(2 * used.bytes(), half.bytes());
  for (const int64_t rows : {1, 5}) {
    expect_the_reference({.parts = {weight.rows(256, 768)}}, bench.normal({rows, 1024}));
    const Tensor x = bench.normal({rows, 512});
    expect_the_reference({.parts = {used}}, x);
    EXPECT_EQ(times(*reference, {.parts = {used}}, x), times(*reference, {.parts = {half}}, x));
  }
}

TEST_P(Blocks, AddIntoASliceAndLeaveTheRest) {
  Weight permuted = blocks(BlockType::q4_0, 10, 64);
  permuted.row_order = shuffled(10);
  const MatrixSource source{.parts = {blocks(BlockType::q4_0, 11, 64), permuted},
                            .activations = Activations::bits16};
  const Tensor x = bench.normal({4, 100}).slice(1, 30, 94);
  const Tensor start = bench.normal({4, 50});
  const auto run = [&](Backend& backend) {
    const Tensor sum = bench.copy(start);
    Ops(backend).add_linear(sum.slice(1, 5, 26), x, *backend.prepare(source));
    return values_of(sum);
  };
  EXPECT_LT(relative_error(run(*tuned), run(*reference)), tolerance(Activations::bits16));
}

TEST_P(Blocks, WhatIsNotFiniteReachesJustItsOwnRow) {
  for (const Activations activations : kBothActivations) {
    const MatrixSource source{.parts = {blocks(BlockType::q4_k, 16, 512)}, .activations = activations};
    const Tensor x = bench.normal({4, 512});
    *x.at<float>(0, 40) = std::numeric_limits<float>::quiet_NaN();
    *x.at<float>(2, 511) = -std::numeric_limits<float>::infinity();
    std::fill_n(x.at<float>(3), 512, 0.0F);
    const Values out = times(*tuned, source, x);
    for (int64_t i = 0; i < 64; ++i) EXPECT_EQ(std::isfinite(out[i]), i / 16 % 2 == 1) << i;
    EXPECT_EQ(out[63], 0);
  }
}

TEST_P(Blocks, NothingIsReadPastTheLastRow) {
  const int64_t size = round_up(1 << 16, sysconf(_SC_PAGESIZE));
  auto* pages =
      static_cast<std::byte*>(mmap(nullptr, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  const Finally unmap([&] { munmap(pages, 2 * size); });
  ASSERT_EQ(mprotect(pages, size, PROT_READ | PROT_WRITE), 0);
  for (const BlockInfo& block : kBlockTypes) {
    SCOPED_TRACE(block.name);
    for (const auto [outputs, inputs] : {Interval{64, kSliceColumns}, {65, block.columns}}) {
      const std::vector<std::byte> bytes = random_blocks(block.type, outputs, inputs, bench.random());
      std::byte* last = pages + size - bytes.size();
      std::ranges::copy(bytes, last);
      const MatrixSource source{.parts = {Weight(block.type, last, outputs, inputs)},
                                .activations = Activations::bits16};
      for (const int64_t rows : {1, 2}) {
        const Tensor x = bench.normal({rows, inputs});
        EXPECT_LT(relative_error(times(*tuned, source, x), times(*reference, source, x)),
                  tolerance(Activations::bits16));
      }
    }
  }
}

// Stands for a checkpoint's planes.
class CopiedPlanes final : public PlanarWeight {
 public:
  explicit CopiedPlanes(Weight whole) : whole_(std::move(whole)) {}
  void gather(Interval rows, Interval blocks, std::byte* out) const override {
    const auto [begin, end] = blocks * block_info(*whole_.blocks).columns;
    whole_.columns(begin, end).gather(rows, out);
  }
  std::vector<Tensor> tensors() const override { return {whole_.codes}; }

 private:
  Weight whole_;
};

TEST_P(Blocks, PlanesAndPartsOfRowsGiveTheSameBitsWhetherKeptOrNot) {
  const Weight stored = blocks(BlockType::int4_64, 150, 448);
  const Weight planar(BlockType::int4_64, std::make_shared<CopiedPlanes>(stored), 150, 448);
  const Tensor x = bench.normal({4, 300});
  const Values expected = times(*tuned, {.parts = {stored.rows(7, 140).columns(100, 400)}}, x);
  for (const Packing packing : {Packing::at_load, Packing::at_each_use}) {
    CpuOptions options = GetParam().options;
    options.packing = packing;
    for (const Weight& weight : {planar, stored}) {
      const MatrixSource source{.parts = {weight.rows(7, 140).columns(100, 400)}};
      EXPECT_TRUE(same_bits(times(*make_cpu_backend(options), source, x), expected));
    }
  }
}

TEST_P(Blocks, ExpertsMayEachHaveTheirOwnTypes) {
  constexpr std::array kTypes{BlockType::q4_k, BlockType::mxfp4, BlockType::q6_k, BlockType::iq2_s};
  std::vector<std::array<Weight, 3>> weights(4);
  for (size_t i = 0; i < weights.size(); ++i)
    weights[i] = {blocks(kTypes[i], 256, 256), blocks(kTypes[i / 2], 256, 256),
                  blocks(kTypes[3 - i], 256, 256)};
  const Tensor x = bench.normal({5, 256});
  const Routing routing{bench.integers({0, 1, 3, 1, 1, 0, 2, 1, 1, 3}, {5, 2}), bench.normal({5, 2})};
  const auto run = [&](Backend& backend) {
    std::vector<GatedMlp> experts;
    experts.reserve(weights.size());
    for (const auto& [gate, up, down] : weights) {
      experts.push_back({backend.prepare({.parts = {gate, up}, .activations = Activations::bits16}),
                         backend.prepare({.parts = {down}, .activations = Activations::bits16})});
    }
    const Tensor out = bench.filled({5, 256}, 0);
    backend.experts(x, experts, routing, out);
    return values_of(out);
  };
  EXPECT_LT(relative_error(run(*tuned), run(*reference)), 2 * tolerance(Activations::bits16));
}

}  // namespace
}  // namespace farspan::test
