#include "backends/cuda/linear/block_rows.h"

#include <algorithm>
#include <cstring>

#include "backends/cuda/linear/product_args.h"
#include "core/dtype.h"
#include "core/integers.h"
#include "formats/code_books.h"
#include "formats/numbers.h"

namespace farspan::cuda {
namespace {

static_assert(kBlockTypes.size() == kFp8Codec, "each block type needs a codec in block_codecs.h");

int64_t stored_columns(const Weight& weight) {
  if (weight.blocks) return weight.block_columns();
  return round_up(weight.first_column + weight.inputs(), block_shape_of(codec_of(weight)).columns);
}

// A codec would read the code for NaN as a number. Returns whether there is one.
bool write_fp8_blocks(std::span<const uint8_t> codes, const Weight& weight, int64_t row, std::byte* out) {
  const int64_t columns = block_shape_of(kFp8Codec).columns;
  for (int64_t block = 0; block * columns < std::ssize(codes); ++block, out += columns + sizeof(float)) {
    float scale = 0;
    widen(weight.scales_of(row) + block * size_of(weight.scales.dtype), weight.scales.dtype, 1, &scale);
    std::memcpy(out, &codes[block * columns], columns);
    std::memcpy(out + columns, &scale, sizeof scale);
  }
  uint8_t largest = 0;
  for (const uint8_t code : codes) largest = std::max<uint8_t>(largest, code & 0x7F);
  return largest == 0x7F;
}

// Neighbours share a byte in `codes`, but in MXFP4 columns i and i + 16 do.
void write_mxfp4_blocks(std::span<const uint8_t> codes, const std::byte* scales, std::byte* out) {
  for (size_t first = 0; first < codes.size(); first += 16) {
    *out++ = *scales++;
    for (size_t i = first; i < first + 8; ++i) {
      *out++ = static_cast<std::byte>((codes[i] & 0x0F) | codes[i + 8] << 4);
      *out++ = static_cast<std::byte>(codes[i] >> 4 | (codes[i + 8] & 0xF0));
    }
  }
}

template <class Book>
Tensor bytes_of(const Book& book) {
  return Tensor::dense(book.data(), DType::u8, {sizeof book});
}

}  // namespace

int codec_of(const Weight& weight) {
  if (weight.blocks) return static_cast<int>(*weight.blocks);
  return weight.codes.dtype == DType::e4m3 ? kFp8Codec : static_cast<int>(BlockType::mxfp4);
}

BlockRows block_rows_of(const Weight& weight) {
  const BlockShape shape = block_shape_of(codec_of(weight));
  const int64_t blocks = stored_columns(weight) / shape.columns;
  BlockRows rows{static_cast<int>(blocks), std::vector<std::byte>(weight.outputs() * blocks * shape.bytes),
                 std::vector<float>(weight.outputs(), weight.factor)};
  if (weight.blocks) {
    weight.gather({0, weight.outputs()}, rows.bytes.data());
    return rows;
  }
  std::vector<uint8_t> codes(blocks * shape.body);
  for (int64_t row = 0; row < weight.outputs(); ++row) {
    std::memcpy(&codes[weight.first_column / values_per_element(weight.codes.dtype)], weight.row_at(row),
                weight.codes.shape[1]);
    std::byte* out = &rows.bytes[row * blocks * shape.bytes];
    if (weight.codes.dtype != DType::e4m3) {
      write_mxfp4_blocks(codes, weight.scales_of(row), out);
    } else if (write_fp8_blocks(codes, weight, row, out)) {
      rows.factors[row] = NAN;
    }
  }
  return rows;
}

std::vector<int32_t> sources_of(const Weight& weight) {
  if (weight.first_column == 0 && !weight.column_order) return {};
  std::vector<int32_t> sources(stored_columns(weight), -1);
  for (int32_t input = 0; input < weight.inputs(); ++input)
    sources[weight.first_column + (weight.column_order ? *weight.column_order.at<int32_t>(input) : input)] =
        input;
  return sources;
}

Tensor code_book_of(const Weight& weight) {
  if (weight.blocks == BlockType::iq1_s || weight.blocks == BlockType::iq1_m) return bytes_of(kIq1Book);
  if (weight.blocks == BlockType::iq2_xxs) return bytes_of(kIq2XxsBook);
  if (weight.blocks == BlockType::iq2_xs) return bytes_of(kIq2XsBook);
  if (weight.blocks == BlockType::iq2_s) return bytes_of(kIq2SBook);
  if (weight.blocks == BlockType::iq3_xxs) return bytes_of(kIq3XxsBook);
  return weight.blocks == BlockType::iq3_s ? bytes_of(kIq3SBook) : Tensor{};
}

}  // namespace farspan::cuda
