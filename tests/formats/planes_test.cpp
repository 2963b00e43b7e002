#include "formats/planes.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "formats/numbers.h"

namespace farspan::test {
namespace {

constexpr int64_t kOutputs = 150;

std::vector<uint32_t> random_words(int64_t count, std::mt19937& random) {
  std::vector<uint32_t> words(count);
  for (uint32_t& word : words) word = random();
  return words;
}

int nibble(const Tensor& words, int64_t row, int64_t column, int64_t index) {
  return static_cast<int>(*words.at<uint32_t>(row, column) >> 4 * index & 15);
}

// The definition of the layouts, for an input that has the scale of `group`.
float value_of(const Int4Planes& p, int64_t out, int64_t in, int64_t group) {
  if (p.layout == Int4Layout::compressed_tensors) {
    return from_f16(*p.scales.at<uint16_t>(out, group)) *
           static_cast<float>(nibble(p.codes, out, in / 8, in % 8) -
                              nibble(p.zeros, out / 8, group, out % 8));
  }
  const bool is_awq = p.layout == Int4Layout::awq;
  const int64_t place = is_awq ? std::array{0, 4, 1, 5, 2, 6, 3, 7}[out % 8] : out % 8;
  const int code = is_awq ? nibble(p.codes, in, out / 8, place) : nibble(p.codes, in / 8, out, in % 8);
  const int zero = (nibble(p.zeros, group, out / 8, place) + p.zero_offset) % 16;
  return from_f16(*p.scales.at<uint16_t>(group, out)) * static_cast<float>(code - zero);
}

void expect_gathers(Int4Layout layout, int64_t inputs, int64_t group, bool reordered) {
  std::mt19937 random(1);
  const bool by_row = layout == Int4Layout::compressed_tensors;
  const int64_t groups = ceil_div(inputs, group);
  const int64_t output_words = ceil_div(kOutputs, 8);
  const Shape shape = layout == Int4Layout::awq ? Shape{inputs, output_words}
                      : by_row                  ? Shape{kOutputs, ceil_div(inputs, 8)}
                                                : Shape{ceil_div(inputs, 8), kOutputs};
  const std::vector<uint32_t> codes = random_words(shape.elements(), random);
  const std::vector<uint32_t> zeros = random_words(groups * output_words, random);
  std::vector<uint16_t> scales(groups * kOutputs);
  for (uint16_t& scale : scales) scale = random() & 0xBFFF;
  const auto by_group = [&](int64_t size) { return by_row ? Shape{size, groups} : Shape{groups, size}; };
  Int4Planes planes{layout,
                    kOutputs,
                    inputs,
                    group,
                    Tensor::dense(codes.data(), DType::i32, shape),
                    Tensor::dense(scales.data(), DType::f16, by_group(kOutputs)),
                    Tensor::dense(zeros.data(), DType::i32, by_group(output_words)),
                    layout == Int4Layout::gptq ? 1 : 0};
  std::vector<int32_t> order(inputs);
  std::iota(order.begin(), order.end(), 0);
  if (reordered) {
    std::ranges::shuffle(order, random);
    planes.column_order = order;
  }

  const Weight weight = int4_weight(planes);
  const int64_t columns = weight.block_columns();
  for (const Interval rows : {Interval{0, kOutputs}, Interval{3, 77}, Interval{kOutputs - 1, kOutputs}}) {
    std::vector<std::byte> bytes(rows.size() * block_bytes(*weight.blocks, columns));
    weight.gather(rows, bytes.data());
    const Weight gathered(*weight.blocks, bytes.data(), rows.size(), columns);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      std::vector<float> expected(columns);
      std::vector<float> found(columns);
      for (int64_t in = 0; in < inputs; ++in)
        expected[order[in]] = value_of(planes, row, in, order[in] / group);
      gathered.read(row - rows.begin, 0, columns, found.data());
      ASSERT_EQ(found, expected) << "row " << row;
    }
  }
}

TEST(Int4Planes, GatherAnyRowsAndPadThemWithZeros) {
  for (const Int4Layout layout : {Int4Layout::awq, Int4Layout::gptq, Int4Layout::compressed_tensors}) {
    for (const auto& [inputs, group] :
         {std::pair{512, 256}, {192, 128}, {96, 32}, {96, 48}, {203, 64}, {203, 16}, {77, 77}}) {
      for (const bool reordered : {false, true}) {
        SCOPED_TRACE(testing::Message() << static_cast<int>(layout) << ": " << inputs << " by " << group);
        expect_gathers(layout, inputs, group, reordered);
      }
    }
  }
}

TEST(Int4Planes, TakeTheLargestBlockThatFits) {
  EXPECT_EQ(int4_block_type(4096, 4096, DType::bf16), BlockType::int4_128);
  EXPECT_EQ(int4_block_type(576, 128, DType::f16), BlockType::int4_64);
  EXPECT_EQ(int4_block_type(4096, 32, DType::f16), BlockType::int4_32);
  EXPECT_EQ(int4_block_type(4096, 128, DType::f32), BlockType::int4_16);
}

}  // namespace
}  // namespace farspan::test
